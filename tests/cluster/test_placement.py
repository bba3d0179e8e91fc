"""`place` is compared with brute force, and with a planted placement."""

import itertools
import json

import numpy as np
import pytest

from oarlock.base.errors import PlacementError
from oarlock.cluster import Cluster, place


@pytest.fixture(autouse=True)
def all_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def cluster_with(tmp_path):
    """One machine of GPUs, with a link at each of these bandwidths."""

    def make(bandwidths, fields=lambda id: {}):
        ids = range(len(bandwidths))
        devices = [{"global_id": id, "type": "GPU"} | fields(id) for id in ids]
        links = [
            {"source_global_id": x, "target_global_id": y, "bandwidth": float(bandwidths[x, y])}
            for x, y in itertools.permutations(ids, 2)
        ]
        content = {"machines": [{"devices": devices, "links": links}]}
        (tmp_path / "cluster.json").write_text(json.dumps(content))
        return Cluster.from_file(tmp_path / "cluster.json")

    return make


def cost(traffic, cluster, devices):
    assert len(set(devices)) == len(traffic)
    return (traffic / cluster.routes.bandwidths(devices)).sum()


def on_rings(mesh, volumes):
    ranks = np.arange(np.prod(mesh)).reshape(mesh)
    traffic = np.zeros((ranks.size, ranks.size))
    for axis, nbytes in enumerate(volumes):
        traffic[ranks, np.roll(ranks, -1, axis)] += nbytes * (mesh[axis] > 1)
    return traffic


def shuffled(traffic, seed=0):
    order = np.random.default_rng(seed).permutation(len(traffic))
    return traffic[np.ix_(order, order)]


@pytest.mark.parametrize(("ranks", "devices"), [(1, 3), (3, 3), (5, 7), (7, 7), (4, 12), (4, 30)])
def test_it_is_the_optimum_on_few_ranks(cluster_with, ranks, devices):
    chance = np.random.default_rng(devices)
    traffic = chance.random((ranks, ranks)) * (1 - np.eye(ranks))
    bandwidths = chance.choice([3, 12, 50, 200], (devices, devices))
    orders = np.array(list(itertools.permutations(range(devices), ranks)))
    best = (traffic / bandwidths[orders[:, :, None], orders[:, None]]).sum((1, 2)).min()
    cluster = cluster_with(bandwidths)
    assert cost(traffic, cluster, place(traffic, cluster)) == pytest.approx(best)


@pytest.mark.quick_with(machines=4)
@pytest.mark.parametrize(
    ("mesh", "machines", "devices"),
    [((2, 2, 4), 4, 4), ((3, 5, 6), 15, 6), ((4, 8, 2), 8, 8), ((2, 3, 4), 9, 4)],
)
def test_a_shuffled_mesh_is_found_again(mesh, machines, devices):
    traffic, cluster = on_rings(mesh, (1, 10, 100)), Cluster.uniform(machines, devices, "A100")
    planted = cost(traffic, cluster, range(len(traffic)))
    traffic = shuffled(traffic)
    assert cost(traffic, cluster, range(len(traffic))) > 2 * planted
    assert cost(traffic, cluster, place(traffic, cluster)) <= 1.02 * planted


def test_islands_in_uneven_machines_with_spare_devices(cluster_with):
    islands = np.random.default_rng(0).permutation(np.repeat(range(6), [4, 4, 2, 4, 3, 4]))
    machines = np.array([0, 0, 1, 1, 2, 3])[islands]
    same = [each[:, None] == each for each in (islands, machines)]
    cluster = cluster_with(np.select(same, [200, 16], 3))
    traffic = shuffled(on_rings((4, 4), (1, 100)))
    used = islands[place(traffic, cluster)]
    assert set(used) == {0, 1, 3, 5}
    assert traffic[used[:, None] != used].max() == 1


def test_rank_order_stays_when_nothing_is_better():
    cluster = Cluster.parse("4x4xA100")
    assert place(on_rings((4, 4), (1, 100)), cluster) == list(range(16))
    assert place(np.zeros((3, 3)), cluster) == [0, 1, 2]


@pytest.mark.parametrize("size", [4, 12])
def test_type_and_memory_are_respected(cluster_with, size):
    special = {0: {"memory": 80}, size: {"type": "CPU"}}
    bandwidths = np.random.default_rng(0).integers(10, 99, (size + 1, size + 1))
    bandwidths[[0, size]] = bandwidths[:, [0, size]] = 1
    cluster = cluster_with(bandwidths, lambda id: {"memory": 16} | special.get(id, {}))
    needs = [{"device_type": "CPU"}, {"memory": 2**35}, *[{}] * (size - 3)]
    traffic = on_rings((size - 1,), (1,))
    assert place(traffic, cluster, needs)[:2] == [size, 0]
    with pytest.raises(PlacementError, match="type and memory"):
        place(traffic, cluster, [{"memory": 2**35}, *needs[1:]])


def test_hidden_gpus_are_not_used(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert sorted(place(np.ones((4, 4)), Cluster.parse("2x4xA100"))) == [1, 3, 5, 7]
    with pytest.raises(PlacementError, match="CUDA_VISIBLE_DEVICES hides 4"):
        place(np.ones((5, 5)), Cluster.parse("2x4xA100"))


@pytest.mark.parametrize(
    ("traffic", "message"),
    [([[0, 1]], "ranks by ranks"), ([[0, -1], [0, 0]], r"traffic\[0, 1\]"), ("many", "numbers")],
)
def test_bad_traffic_is_refused(traffic, message):
    with pytest.raises(ValueError, match=message):
        place(traffic, Cluster.parse("4xA100"))
