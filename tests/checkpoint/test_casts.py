"""A value that its new dtype cannot hold is an error, which changes nothing."""

import math

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import oarlock
import oarlock.distributed as dist
from oarlock.cli import main


def overflow(name):
    return pytest.raises(oarlock.CheckpointError, match=f"{name} holds .* which overflows")


@pytest.mark.parametrize(
    ("saved", "loaded", "fitting", "too_large"),
    [
        (torch.float32, torch.float16, [65519.0, -math.inf, math.nan, 1e-30], -65520.0),
        (torch.float32, torch.bfloat16, [3.39e38, math.inf], torch.finfo().min),
        (torch.bfloat16, torch.float16, [65280.0], 65536.0),
        (torch.float64, torch.float32, [3.4e38], 1e39),
        (torch.float32, torch.float8_e4m3fn, [448.0], 1000.0),
        (torch.complex128, torch.complex64, [1 + 1j], 1e39j),
        (torch.int64, torch.int32, [2**31 - 1, -(2**31)], 2**31),
        (torch.int8, torch.uint8, [0, 127], -1),
        (torch.uint64, torch.int64, [2**63 - 1], 2**63),
        (torch.int32, torch.float16, [65504], 70000),
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["ours", "safetensors"])
def test_only_what_overflows_is_refused(tmp_path, source, saved, loaded, fitting, too_large):
    def load(last):
        values = torch.tensor([*fitting, last], dtype=saved)
        stored = {"a": torch.ones(2), "w": values}
        if source == "ours" or saved is torch.complex128:
            dist.save_state_dict(stored, tmp_path)
        else:
            safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
        dist.load_state_dict(state, tmp_path)
        return values

    state = {"a": torch.zeros(2), "w": torch.zeros(len(fitting) + 1, dtype=loaded)}
    with overflow("w"):
        load(too_large)
    assert not any(each.view(torch.uint8).any() for each in state.values())
    assert load(1).to(loaded).view(torch.uint8).equal(state["w"].view(torch.uint8))


def test_an_overflow_in_one_shard_changes_no_rank(ranks, tmp_path):
    def on_each_rank():
        mesh = dist.ProcessMesh(range(3))
        rows = dist.shard_tensor(torch.zeros(7, 2).half(), mesh, [dist.Shard(0)])
        with overflow("w"):
            dist.load_state_dict({"w": rows}, tmp_path)
        assert not rows.to_local().any()

    (weight := torch.ones(7, 2))[6, 1] = 1e5
    dist.save_state_dict({"w": weight}, tmp_path)
    ranks(3, "shm").run(on_each_rank)


def test_state_that_its_owner_would_cast_is_checked_too(tmp_path):
    class Counter:
        def __init__(self, count):
            self.count = count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count.copy_(state["count"])

    def built(dtype):
        model = nn.Linear(1, 1).to(dtype)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    wide = built(torch.float32)
    wide["model"](torch.full([1], 1e5)).backward()
    wide["optimizer"].step()
    dist.save_state_dict(wide | {"tokens": Counter(torch.tensor(2**40))}, tmp_path)
    with overflow("optimizer.state.model.weight.exp_avg_sq"):
        dist.load_state_dict(built(torch.float16), tmp_path)
    with overflow("tokens.count"):
        dist.load_state_dict({"tokens": Counter(torch.tensor(0).int())}, tmp_path)


def test_paddles_ways_of_loading_are_checked(tmp_path):
    state = {"bias": torch.ones(1), "weight": torch.full([1, 1], 1e5)}
    oarlock.save(state, tmp_path / "model.pdparams")
    model = nn.Linear(1, 1).half()
    before = model.bias.item()
    with overflow("weight"):
        oarlock.load_paddle_weights(model, tmp_path / "model.pdparams")
    with overflow("weight"):
        dist.to_static(model).set_state_dict(state)
    assert model.bias.item() == before


def test_an_export_that_overflows_leaves_the_last_one(tmp_path):
    def export(*flags):
        paths = [str(tmp_path / "saved"), str(tmp_path / "out")]
        return CliRunner().invoke(main, ["checkpoint", "export", *paths, *flags])

    dist.save_state_dict({"a": torch.ones(2), "w": torch.full([2], 1e5)}, tmp_path / "saved")
    assert export("--dtype=bfloat16").exit_code == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    refused = export("--dtype=float16", "--overwrite", "--max_shard_size=4")
    assert refused.exit_code == 1
    assert "w holds 100000.0, which overflows float16" in refused.output
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


@pytest.mark.parametrize("level", [None, "os", "p_g_os"])
def test_the_wrappers_own_loads_are_checked(ranks, level):
    def on_each_rank():
        plain = nn.Linear(5, 4)
        adam = torch.optim.Adam(plain.parameters())
        plain(torch.full([5], 3e4)).sum().backward()
        adam.step()
        plain.weight.data[-1, -1] = 1e5
        model = nn.Linear(5, 4).half()
        optimizer = torch.optim.Adam(model.parameters())
        if level:
            model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, level)
        else:
            model, optimizer = dist.DataParallel(model), dist.shard_optimizer(optimizer)
        with overflow("weight"):
            model.set_state_dict(plain.state_dict())
        with overflow("state.0.exp_avg_sq"):
            optimizer.load_state_dict(adam.state_dict())
        plain.weight.data.fill_(2)
        model.load_state_dict(plain.state_dict())
        torch.testing.assert_close(model(torch.ones(5).half()), plain(torch.ones(5)).half())

    ranks(3, "shm").run(on_each_rank)
