"""Meshes and placements are descriptions, and need no job."""

import copy
import pickle

import numpy as np
import pytest
from torch.distributed import tensor as native

from oarlock.distributed import (
    DistAttr,
    Partial,
    Placement,
    ProcessMesh,
    ReduceType,
    Replicate,
    Shard,
)

MESH = ProcessMesh([[0, 1, 2], [3, 4, 5]], ["x", "y"])


def facts(mesh):
    return mesh.shape, mesh.process_ids, mesh.dim_names


def test_a_mesh_describes_itself():
    assert (MESH.ndim, MESH.size, MESH.mesh.tolist()) == (2, 6, [[0, 1, 2], [3, 4, 5]])
    assert (MESH.dim_size(1), MESH.get_dim_size("x"), MESH.empty()) == (3, 2, False)
    assert (MESH.contains(3), 6 in MESH) == (True, False)
    assert [MESH.get_rank_by_dim_and_process_id("y", rank) for rank in (5, 9)] == [2, -1]
    assert str(MESH[0]) == "shape [3], process_ids [0, 1, 2], dim_names ['y']"


def test_indexing():
    assert facts(MESH[:, 1]) == ([2], [1, 4], ["x"])
    assert facts(MESH[0:1]) == ([1, 3], [0, 1, 2], ["x", "y"])
    assert facts(MESH[1, 2]) == ([1], [5], ["d0"])
    assert facts(MESH.get_mesh_with_dim("y")) == ([3, 2], [0, 3, 1, 4, 2, 5], ["y", "x"])
    assert facts(MESH.get_mesh_with_dim("y", 2)) == ([2], [2, 5], ["x"])
    assert facts(MESH["x"]) == ([2], [0, 3], ["x"])


def test_a_short_index_keeps_the_other_names():
    cube = ProcessMesh(np.arange(8).reshape(2, 2, 2), ["a", "b", "c"])
    assert cube[(1, slice(None))].dim_names == ["b", "c"]


def test_equality_ignores_names():
    same = ProcessMesh(shape=[2, 3], process_ids=list(range(6)))
    assert {MESH, same, pickle.loads(pickle.dumps(MESH))} == {MESH}
    assert same.unique_id == MESH.unique_id != ProcessMesh([[3, 4, 5], [0, 1, 2]]).unique_id


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ProcessMesh([[0, 1], [2]]), "do not form a grid"),
        (lambda: ProcessMesh([0, 0]), "more than once"),
        (lambda: ProcessMesh([0, -1]), "from 0 up"),
        (lambda: ProcessMesh([]), "from 0 up"),
        (lambda: ProcessMesh([[0]], ["x", "x"]), "2 distinct dim_names"),
        (ProcessMesh, "either mesh"),
        (lambda: MESH.dim_size("z"), "Unknown axis"),
        (lambda: DistAttr(MESH, ["x", "x"]), "two dims over one axis"),
    ],
)
def test_bad_descriptions_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_placements_equal_pytorchs():
    ours = [Shard(dim=1), Replicate(), Partial(), Partial(ReduceType.kRedMax)]
    theirs = [native.Shard(1), native.Replicate(), native.Partial(), native.Partial("max")]
    assert ours == theirs == ours == copy.deepcopy(ours) != ours[::-1]
    assert set(ours) == set(theirs)
    assert all(isinstance(each, Placement) for each in ours)
    assert list(map(str, ours[:3])) == ["Shard(dim=1)", "Replicate()", "Partial(reduce_type=SUM)"]
    assert [each.is_replicated() for each in ours] == [False, True, False, False]
    assert (ours[0].is_shard(1), ours[0].get_dim()) == (True, 1)
    assert ours[3].reduce_type() is ReduceType.kRedMax


def test_dist_attr():
    attribute = DistAttr(MESH, ["y", None])
    assert (attribute.dims_mapping, attribute.placements) == ([1, -1], [Replicate(), Shard(0)])
