"""State comes back from a checkpoint under any layout, or is refused."""

import collections
import copy
import itertools
import json
import math
import random
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import oarlock
import oarlock.distributed as dist
from oarlock.distributed import Partial, ProcessMesh, Replicate, Shard

FIXTURE = Path(__file__).with_name("format-1")
VALUES = {
    "numbers": [None, True, 2**70, -0.1, math.inf, 1 + 2j, np.float32(0.1), np.int8(3)],
    "text": "Café\n\x1b[0m \udc80",
    "containers": ((1, [2]), {3, "4"}, frozenset([5]), {(6, 7): b"\x00\xff"}, {}, []),
    "milestones": collections.Counter({10: 1, 20: 2}),
    "others": [Path("a/b"), torch.bfloat16, torch.device("cpu"), {"of": "list"}],
}


def weights(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def whole(tensor):
    return dist.unshard_dtensor(tensor).detach()


def pieces_of(folder):
    return {path.name: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}


def test_values_and_every_dtype_come_back(tmp_path):
    dtypes = "float64 float16 bfloat16 float8_e4m3fn int64 int8 uint16 bool complex64 complex128"
    tensors = {name: (weights(3, 2).abs() * 3).to(getattr(torch, name)) for name in dtypes.split()}
    tensors |= {"scalar": weights(), "empty": weights(0, 3), "strided": weights(600, 700).t()}
    tensors |= {"conjugate": tensors["complex64"].conj(), "expanded": weights(1).expand(5)}
    nested = [weights(2), (np.arange(3)[::-1], 4), {5: weights(3).relu().to_sparse()}]
    dist.save_state_dict({"values": VALUES, "tensors": tensors, "nested": nested}, tmp_path)

    dist.load_state_dict(loaded := {}, tmp_path)
    assert loaded["values"] == VALUES
    assert [*map(type, loaded["values"]["numbers"])] == [*map(type, VALUES["numbers"])]
    assert type(loaded["values"]["milestones"]) is collections.Counter
    torch.testing.assert_close(loaded["tensors"], tensors, rtol=0, atol=0)
    torch.testing.assert_close(loaded["nested"][::2], nested[::2], rtol=0, atol=0)
    assert loaded["nested"][1][0].tolist() == [2, 1, 0]
    assert sum(map(len, pieces_of(tmp_path).values())) > len(dtypes.split())  # the library agrees


def test_tensors_are_filled_in_place_and_values_replaced(tmp_path):
    dist.save_state_dict({"a": {"w": weights(3), "n": 1}, "l": [(weights(2), 7)], "x": 0}, tmp_path)
    w, v = nn.Parameter(torch.zeros(3, dtype=torch.float64)), torch.zeros(2)
    dist.load_state_dict(state := {"a": {"w": w, "n": None}, "l": [(v, 0)]}, tmp_path)
    assert state == {"a": {"w": w, "n": 1}, "l": [(v, 7)]}
    assert w.tolist() == weights(3).tolist()
    assert v.equal(weights(2))


def test_containers_and_arrays_stay_the_users_own(tmp_path):
    saved = {"losses": [0.5], "seen": {3}, "by_class": {1: 2}, "counts": np.ones(2), "more": [7]}
    dist.save_state_dict(saved, tmp_path)
    own = [], {9}, collections.defaultdict(int, {5: 5}), np.zeros(2)
    dist.load_state_dict(state := dict(zip(saved, [*own, own[0]], strict=True)), tmp_path)
    assert (*own[:3], own[3].tolist()) == ([0.5], {3}, {1: 2}, [1, 1])
    assert (state["losses"] is own[0], state["more"]) == (True, [7])


def layouts(ndim):
    line, square = ProcessMesh([2, 0, 3]), ProcessMesh([[0, 1], [2, 3]])
    kinds = [Replicate(), Partial(), *map(Shard, range(ndim))]
    return [
        None,
        *((line, [each]) for each in kinds),
        *((square, list(each)) for each in itertools.product(kinds, repeat=2)),
    ]


def test_any_layout_loads_into_any_other(ranks, tmp_path):
    def on_each_rank():
        chance, before, after, values = random.Random(0), {}, {}, {}
        for key in map(str, range(120)):
            shape = [chance.randint(1, 7) for _ in range(chance.randint(0, 3))]
            value = values[key] = weights(*([700, 1100] if key in "0123" else shape), seed=int(key))
            for state, data in ((before, value), (after, torch.full_like(value, math.nan))):
                layout = chance.choice(layouts(value.dim()))
                state[key] = data if layout is None else dist.shard_tensor(data, *layout)
        dist.save_state_dict(before, tmp_path)
        dist.load_state_dict(after, tmp_path)
        for key, tensor in after.items():
            result = whole(tensor)
            if not isinstance(tensor, DTensor) or tensor.device_mesh.get_coordinate():
                assert result.equal(values[key]), key
        return values

    values = ranks(4, "shm").run(on_each_rank)[0]
    dist.load_state_dict(alone := {}, tmp_path)
    torch.testing.assert_close(alone, values, rtol=0, atol=0)


def test_a_dim_that_is_sharded_in_groups(ranks, tmp_path):
    def on_each_rank():
        mesh = torch.distributed.init_device_mesh("cpu", (2, 2))
        placements = [_StridedShard(0, split_factor=2), Shard(0)]  # as FSDP2 over TP has them
        grouped = distribute_tensor(weights(12, 3), mesh, placements, src_data_rank=None)
        dist.save_state_dict({"w": grouped}, tmp_path)
        dist.load_state_dict(plain := {"w": torch.zeros(12, 3)}, tmp_path)
        dist.load_state_dict(again := {"w": torch.zeros_like(grouped)}, tmp_path)
        assert plain["w"].equal(weights(12, 3))
        assert again["w"].to_local().equal(grouped.to_local())

    ranks(4, "shm").run(on_each_rank)


def test_replicas_and_ties_are_written_once_and_by_all(ranks, tmp_path):
    def on_each_rank():
        tied = weights(2**20)
        small = {f"small{index}": weights(1000, seed=index) for index in range(9)}
        dist.save_state_dict({"a": tied, "b": tied.detach(), **small}, tmp_path)

    ranks(3, "shm").run(on_each_rank)
    sizes = [sum(t.numel() for t in file.values()) for file in pieces_of(tmp_path).values()]
    assert sum(sizes) == 2**20 + 9000
    assert len(sizes) == 3
    assert max(sizes) < 1.05 * min(sizes)
    dist.load_state_dict(untied := {"a": torch.zeros(2**20), "b": torch.zeros(2**20)}, tmp_path)
    assert untied["a"].equal(untied["b"])


def test_tensors_that_are_tied_now_must_have_been_equal(tmp_path):
    dist.save_state_dict({"a": weights(3), "same": weights(3), "other": weights(3) + 1}, tmp_path)
    tied = torch.zeros(3)
    dist.load_state_dict({"a": tied, "same": tied, "absent": tied}, tmp_path)
    with pytest.raises(oarlock.CheckpointError, match="other and a are tied here, but differ"):
        dist.load_state_dict({"a": tied, "other": tied}, tmp_path)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_rank_reads_about_what_it_needs(ranks, tmp_path, dim):
    def on_each_rank():
        state = {
            "w": dist.shard_tensor(torch.zeros(2048, 2048), ProcessMesh(range(4)), [Shard(dim)])
        }
        before = psutil.Process().io_counters().read_chars
        dist.load_state_dict(state, tmp_path)
        return psutil.Process().io_counters().read_chars - before

    dist.save_state_dict({"w": weights(2048, 2048)}, tmp_path)
    assert all(2**22 <= each < 1.1 * 2**22 for each in ranks(4, "shm").run(on_each_rank))


def test_what_differs_between_ranks_goes_back_to_each(ranks, tmp_path):
    def save_and_load():
        rank = dist.get_rank()
        own = {"stats": weights(rank + 1), "n": rank, "offsets": {f"file{rank}": rank}}
        dist.save_state_dict(own, tmp_path)
        dist.load_state_dict(loaded := dict.fromkeys(own), tmp_path)
        torch.testing.assert_close(loaded, own)

    ranks(3, "shm").run(save_and_load)
    loaded = {"stats": torch.zeros(1), "n": -1}
    for strict in (True, False):
        with pytest.raises(oarlock.CheckpointError, match=r"stats, n differed .* fallback_rank"):
            dist.load_state_dict(loaded, tmp_path, strict=strict)
        assert (loaded["stats"].item(), loaded["n"]) == (0, -1)
    for placeholders in ({"stats": None, "n": None}, {}):
        with pytest.raises(oarlock.CheckpointError, match=r"differed .* fallback_rank"):
            dist.load_state_dict(placeholders, tmp_path)
    dist.load_state_dict(loaded := {"offsets": {}}, tmp_path)
    assert loaded["offsets"] == {"file0": 0, "file1": 1, "file2": 2}
    for rank in range(3):
        dist.load_state_dict(loaded := {}, tmp_path, fallback_rank=rank)
        expected = {"stats": weights(rank + 1), "n": rank, "offsets": {f"file{rank}": rank}}
        torch.testing.assert_close(loaded, expected)
    with pytest.raises(ValueError, match="fallback_rank is 3, but it was saved by ranks 0-2"):
        dist.load_state_dict({}, tmp_path, fallback_rank=3)


def test_batch_norm_resumes_on_another_number_of_ranks(ranks, tmp_path):
    def train(seed):
        model = dist.DataParallel(nn.BatchNorm1d(2))
        kept = dist.Checkpointer(tmp_path, model=model)
        if not kept.resume():
            model(weights(4, 2) + dist.get_rank() + seed).sum().backward()
            kept.save(1)
        return model.state_dict()["running_mean"].tolist()

    first, *others = ranks(3, "shm").run(train, 1)
    assert first not in others
    assert ranks(2, "shm").run(train, 5) == [first, first]


def test_ranks_may_each_load_a_part_of_a_module_if_together_they_load_all(ranks, tmp_path):
    def layers(names):
        return nn.ModuleDict({name: nn.Linear(1, 1) for name in names})

    def on_each_rank():
        dist.load_state_dict({"model": (own := layers(["a", "bc"][dist.get_rank()]))}, tmp_path)
        with pytest.raises(
            oarlock.CheckpointError, match=r"for model\.c\.weight, model\.c\.bias\."
        ):
            dist.load_state_dict({"model": layers("ab"[dist.get_rank()])}, tmp_path)
        return own.state_dict()

    dist.save_state_dict({"model": (whole := layers("abc"))}, tmp_path)
    first, second = ranks(2, "shm").run(on_each_rank)
    torch.testing.assert_close(first | second, whole.state_dict())


def test_random_state(ranks, tmp_path):
    def draws():
        return torch.rand(()).item(), random.gauss(), np.random.normal()

    def save():
        torch.manual_seed(0)
        random.seed(dist.get_rank())
        draws()
        dist.save_state_dict({"own": (own := torch.Generator().manual_seed(5))}, tmp_path)
        return (*draws(), torch.rand((), generator=own).item())

    def load(**options):
        dist.load_state_dict({"own": (own := torch.Generator())}, tmp_path, **options)
        return (*draws(), torch.rand((), generator=own).item())

    saved, loaded = ranks(2, "shm").run(save), ranks(3, "shm").run(load)
    assert loaded[:2] == saved
    assert loaded[2][0] == saved[0][0]  # those were in step
    assert loaded[2][1] not in (saved[0][1], saved[1][1])
    assert ranks(2, "shm").run(load, random_state=False)[0][:3] != saved[0][:3]


def test_one_ranks_checkpoint_does_not_make_all_draw_alike(ranks, tmp_path):
    def load():
        torch.manual_seed(dist.get_rank())
        random.seed(0)
        dist.load_state_dict({}, tmp_path)
        return torch.rand(()).item(), random.random()

    dist.save_state_dict({}, tmp_path)
    expected = torch.rand(()).item(), random.random()
    first, second = ranks(2, "shm").run(load)
    assert first == expected
    assert (second[0] == first[0], second[1] == first[1]) == (False, True)


def test_all_faults_are_listed_before_any_rank_changes(ranks, tmp_path):
    def on_each_rank():
        state = {"fine": torch.zeros(2), "step": 0}
        if dist.get_rank() == 1:
            state |= {
                "wide": torch.zeros(4),
                "weigth": torch.zeros(1),
                "ids": torch.zeros(1).long(),
            }
        with pytest.raises(oarlock.CheckpointError) as caught:
            dist.load_state_dict(state, tmp_path)
        assert (state["fine"].tolist(), state["step"]) == ([0, 0], 0)
        return str(caught.value)

    saved = {"fine": weights(2), "wide": weights(3), "weight": weights(1), "ids": weights(1)}
    dist.save_state_dict(saved | {"step": 1}, tmp_path)
    for message in ranks(2, "shm").run(on_each_rank):
        assert "On rank 1" in message
        assert "wide is float32[4] here, but float32[3] in the checkpoint" in message
        assert "ids is int64[1] here" in message
        assert "lacks weigth. Nearest to weigth, it has weight" in message
    state = {"fine": torch.zeros(2), "new": torch.zeros(1)}
    with pytest.warns(UserWarning, match="lacks new"):
        dist.load_state_dict(state, tmp_path, strict=False)
    assert state["fine"].equal(weights(2))


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"a.b": 1, "a": {"b": 2}}, "both give 'a.b'"),
        ({"config": {"hook": print}}, "config.hook holds a builtin_function"),
        ({"w": torch.empty(2, device="meta")}, "w has no memory"),
        ({"opt": torch.optim.SGD([nn.Parameter(torch.ones(2))])}, "Put the model that has it"),
        ([torch.ones(1)], "must be a dict"),
    ],
)
def test_state_that_cannot_be_kept(tmp_path, state, words):
    with pytest.raises(oarlock.OarlockError, match=words):
        dist.save_state_dict(state, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_group_saves_by_itself_but_not_half_a_tensor(ranks, tmp_path):
    def on_each_rank():
        pair = dist.new_group([1, 2])
        own = dist.shard_tensor(weights(5), ProcessMesh([2, 1]), [Shard(0)])
        spread = dist.shard_tensor(weights(5), ProcessMesh([0, 1, 2]), [Shard(0)])
        if dist.get_rank() in pair.ranks:
            dist.save_state_dict({"w": own}, tmp_path, pair, coordinator_rank=2)
            with pytest.raises(oarlock.CheckpointError, match="w lies on ranks 0-2"):
                dist.save_state_dict({"w": spread}, tmp_path, pair)

    ranks(3, "shm").run(on_each_rank)
    dist.load_state_dict(loaded := {}, tmp_path)
    assert loaded["w"].equal(weights(5))


class Counting(nn.Linear):
    seen = ()

    def get_extra_state(self):
        return {"seen": torch.tensor(self.seen)}

    def set_extra_state(self, state):
        self.seen = state["seen"].tolist()


@pytest.mark.thorough
def test_keys_ignore_wrappers_and_the_order_of_groups(tmp_path):
    def groups(model):
        return [{"params": [model[0].weight], "lr": 0.5}, {"params": [model[0].bias], "lr": 0.25}]

    model = nn.Sequential(Counting(2, 3))
    model[0].seen = [1, 2, 3]
    optimizer = torch.optim.Adam(groups(model), fused=True)
    model(weights(2)).sum().backward()
    optimizer.step()
    wrapped = torch.compile(nn.Sequential(torch.compile(model[0])))
    dist.save_state_dict({"optimizer": optimizer, "models": [wrapped]}, tmp_path)

    fresh = nn.Sequential(Counting(2, 3))
    reordered = torch.optim.Adam(groups(fresh)[::-1], lr=9.0)
    dist.load_state_dict({"optimizer": reordered, "models": [fresh]}, tmp_path)
    assert fresh[0].seen == [1, 2, 3]
    assert [(g["lr"], g["fused"]) for g in reordered.param_groups] == [(0.25, None), (0.5, None)]
    torch.testing.assert_close(reordered.state[fresh[0].bias], optimizer.state[model[0].bias])
    for other, words in [
        (torch.optim.Adam(fresh.parameters()), "saved with different lr"),
        (torch.optim.SGD(groups(fresh)), "of another kind"),
    ]:
        with pytest.raises(oarlock.CheckpointError, match=words):
            dist.load_state_dict({"optimizer": other, "models": [fresh]}, tmp_path)


def test_keys_ignore_a_wrapper_inside_the_model(tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(nn.DataParallel(nn.Linear(1, 1, bias=False)))
    dist.save_state_dict(averaged, tmp_path)
    dist.load_state_dict(loaded := {}, tmp_path)
    assert sorted(loaded) == ["module.weight", "n_averaged"]


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "NAdam", "ASGD", "Adafactor", "LBFGS"])
def test_optimizers_and_schedulers_go_on_as_they_would_have(tmp_path, kind):
    def make():
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1)
        steps = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
        warm = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=4)
        return {
            "m": model,
            "o": optimizer,
            "s": torch.optim.lr_scheduler.ChainedScheduler([steps, warm]),
        }

    def train(state):
        def closure():
            state["o"].zero_grad()
            (loss := (state["m"](weights(9, 3)) - weights(9, 1)).square().mean()).backward()
            return loss

        for _ in range(2):
            state["o"].step(closure)
            state["s"].step()
        return copy.deepcopy(state["m"].state_dict())

    train(first := make())
    dist.save_state_dict(first, tmp_path)
    dist.load_state_dict(second := make(), tmp_path)
    torch.testing.assert_close(train(second), train(first), rtol=0, atol=0)


def test_optimizer_state_that_is_no_parameters_comes_back(tmp_path):
    model = nn.Linear(1, 1)
    old, new = (torch.optim.SGD(model.parameters()) for _ in range(2))
    old.state["k"], new.state["k"] = torch.tensor(5), torch.tensor(0)
    dist.save_state_dict({"model": model, "optimizer": old}, tmp_path)
    dist.load_state_dict({"model": model, "optimizer": new}, tmp_path)
    assert new.state == {"k": 5}


def test_a_model_with_fewer_layers_does_not_load_in_silence(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False))
    dist.save_state_dict({"model": model}, tmp_path)
    part = nn.Sequential(nn.Linear(1, 1))
    with pytest.raises(oarlock.CheckpointError, match=r"no place for model\.1\.weight.*strict"):
        dist.load_state_dict({"model": part}, tmp_path)
    assert part[0].bias != model[0].bias
    dist.load_state_dict({"model": part}, tmp_path, strict=False)
    assert part[0].bias == model[0].bias

    model[1].weight = model[0].weight  # then nothing is lost
    dist.save_state_dict({"model": model}, tmp_path)
    dist.load_state_dict({"model": part}, tmp_path)


def test_a_model_loads_without_the_optimizer_that_was_saved_with_it(tmp_path):
    def new_step():
        model = nn.Linear(2, 1)
        return dist.to_static(model, None, nn.MSELoss(), torch.optim.Adam(model.parameters()))

    (step := new_step())(torch.ones(2, 2), torch.zeros(2, 1))
    for saved in (step, step.state_dict()):
        dist.save_state_dict({"model": saved}, tmp_path / "one")
        dist.load_state_dict({"model": (plain := nn.Linear(2, 1))}, tmp_path / "one")
        assert plain.bias == step.state_dict()["bias"]
    with pytest.raises(oarlock.CheckpointError, match=r"no place for model\.optimizer\."):
        dist.load_state_dict({"model": new_step()}, tmp_path / "one")

    dist.Checkpointer(tmp_path / "run", model=plain).save(1)
    with pytest.raises(oarlock.CheckpointError, match=r"lacks model\.optimizer.*strict=False"):
        dist.Checkpointer(tmp_path / "run", model=new_step()).resume()


def test_an_optimizers_own_dict_can_stand_in_for_it(tmp_path):
    optimizer = torch.optim.Adam([weight := nn.Parameter(weights(2))], lr=0.5)
    weight.sum().backward()
    optimizer.step()
    dist.save_state_dict({"optimizer": optimizer.state_dict()}, tmp_path)
    dist.load_state_dict(state := {"optimizer": torch.optim.Adam([weight]).state_dict()}, tmp_path)
    torch.testing.assert_close(state["optimizer"]["state"], optimizer.state_dict()["state"])
    assert state["optimizer"]["param_groups"][0]["lr"] == 0.5


def fixture_state():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def test_format_1_still_loads():
    """Two ranks saved it at ZeRO level p_g_os, after a step with gradients of one."""
    state = fixture_state() | dict.fromkeys(["values", "rank", "nested"])
    dist.load_state_dict(state, FIXTURE, fallback_rank=0)
    weight = state["model"][0].weight
    torch.testing.assert_close(weight, torch.arange(15.0).view(5, 3) - 0.5)
    torch.testing.assert_close(state["optimizer"].state[weight]["exp_avg"], torch.full([5, 3], 0.1))
    assert state["optimizer"].param_groups[0]["lr"] == 0.5
    assert (state["values"], state["rank"]) == (VALUES, 0)
    assert [state["nested"][0].tolist(), state["nested"][1].to_dense().tolist()] == [[0, 1], [0, 2]]
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(7))


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    import xxhash

    body = json.dumps({"version": 3})[1:].encode()
    first_line = f'{{"checksum":"{xxhash.xxh3_64_hexdigest(body)}",\n'.encode()
    (tmp_path / "oarlock-manifest.json").write_bytes(first_line + body)
    with pytest.raises(oarlock.CheckpointError, match=r"version 3.*Upgrade"):
        dist.load_state_dict({}, tmp_path)
