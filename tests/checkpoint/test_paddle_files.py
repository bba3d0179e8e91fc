"""Paddle's formats are read and written. tests/interop trades files with Paddle itself."""

import io
import json
import os
import pickle
import shutil
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import oarlock
import oarlock.distributed as dist
from oarlock.checkpoint.paddle import objects

SHARED = Path(__file__).parents[3] / "shared" / "data" / "paddle-files"
#: Written by tests/interop/paddle_side.py.
OWN = Path(__file__).with_name("written-by-paddle")
TABLE = "StructuredToParameterName@@"

needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")


def from_node(node):
    if node["kind"] == "tensor":
        return torch.tensor(node["values"], dtype=getattr(torch, node["dtype"])).view(node["shape"])
    if node["kind"] == "dict":
        return {key: from_node(each) for key, each in node["items"].items()}
    if node["kind"] == "value":
        return node["value"]
    return {"list": list, "tuple": tuple}[node["kind"]](map(from_node, node["items"]))


def described(tree):
    if isinstance(tree, torch.Tensor):
        return tree.dtype, tree.shape, tree.tolist()
    if isinstance(tree, dict):
        return [(key, described(each)) for key, each in tree.items()]
    return type(tree)(map(described, tree)) if isinstance(tree, list | tuple) else tree


class Call:
    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe


@needs_shared
def test_paddles_files():
    for name, entry in json.loads((SHARED / "save" / "expected.json").read_text()).items():
        loaded = oarlock.load(SHARED / "save" / name)
        assert described(loaded) == described(from_node(entry["content"])), name


@needs_shared
def test_paddles_folders():
    for name, entry in json.loads((SHARED / "distcp" / "expected.json").read_text()).items():
        expected = {key: from_node(node) for key, node in entry["tensors"].items()}
        loaded = {key: torch.zeros_like(each) for key, each in expected.items()}
        dist.load_state_dict(loaded, SHARED / "distcp" / name)
        assert described(loaded) == described(expected)


@pytest.mark.parametrize("release", ["2.6.2", "3.3.1"])
def test_a_paddle_folder_loads_into_other_shards(ranks, tmp_path, release):
    def on_each_rank():
        zeros = dist.shard_tensor(torch.zeros(4, 6), dist.ProcessMesh([0, 1, 2]), [dist.Shard(1)])
        dist.load_state_dict(state := {"rows": zeros, "whole": None}, tmp_path)
        assert zeros.full_tensor().equal(torch.arange(24.0).view(4, 6))
        assert state["whole"].equal(torch.arange(3))

    shutil.copytree(OWN / release / "folder", tmp_path, dirs_exist_ok=True)
    ranks(3, "shm").run(on_each_rank)
    for fault in (lambda file: file.write_bytes(file.read_bytes()[:-9]), Path.unlink):
        fault(tmp_path / "1_0.distcp")
        with pytest.raises(oarlock.CheckpointError, match=r"1_0\.distcp.*rows"):
            dist.load_state_dict({"rows": torch.zeros(4, 6)}, tmp_path)


@pytest.mark.parametrize("release", ["2.6.2", "3.3.1"])
def test_paddle_weights_compute_the_same_in_pytorch(paddle_twin, release):
    model, case = paddle_twin().eval(), oarlock.load(OWN / release / "case.pdtensor")
    oarlock.load_paddle_weights(model, OWN / release / "model.pdparams")
    torch.testing.assert_close(model(case["input"]), case["output"])


def test_paddle_weights_that_do_not_fit_change_nothing(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    stored = {"0.weight": torch.ones(2, 3), "1.weight": torch.ones(1, 3), "2.bias": torch.ones(1)}
    oarlock.save(stored, tmp_path / "file")
    with pytest.raises(oarlock.CheckpointError) as caught:
        oarlock.load_paddle_weights(model, tmp_path / "file")
    for words in ("lacks 0.bias", "1.weight is [1, 3] here", "no place for 2.bias"):
        assert words in str(caught.value)
    assert not model[0].weight.eq(1).any()
    oarlock.load_paddle_weights(model[:1], tmp_path / "file", strict=False)
    assert model[0].weight.eq(1).all()


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_round_trip(protocol):
    dtypes = (torch.bfloat16, torch.float16, torch.bool, torch.int8, torch.complex64)
    tensors = {str(each): torch.arange(6).view(2, 3).t().to(each) for each in dtypes}
    tensors |= {"scalar": torch.tensor(1.5, requires_grad=True), "empty": torch.ones(0, 2)}
    nested = OrderedDict(a=[tensors, ("name", torch.ones(1))], b={1: None}, c={np.float32(2), b""})
    for obj in (tensors, tensors | {"schedule": {"lr": 0.1}}, nested, torch.ones(2), {}, [3j]):
        oarlock.save(obj, stream := io.BytesIO(), protocol)
        assert described(oarlock.load(io.BytesIO(stream.getvalue()))) == described(obj)


def test_the_layouts_are_paddles(tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "_LARGEST_SLICE_BYTES", 16)
    file, weight = tmp_path / "new" / "file", torch.arange(6.0).view(2, 3)
    oarlock.save({"w": weight, "b": torch.ones(1, dtype=torch.bfloat16)}, file, protocol=2)
    raw = pickle.loads(file.read_bytes())
    assert list(raw) == ["b", "w@@.0", "w@@.1", "UnpackBigParamInfor@@", TABLE]
    assert (raw["b"].dtype, raw["b"].item()) == (np.uint16, 0x3F80)
    assert oarlock.load(file)["w"].equal(weight)
    assert oarlock.load(file, return_numpy=True)["w"].flags.writeable
    assert oarlock.load(file, keep_name_table=True)[TABLE] == {"w": "w", "b": "b"}

    oarlock.save([weight, np.ones(2)], file)
    assert [type(each) for each in pickle.loads(file.read_bytes())] == [tuple, np.ndarray]
    assert [type(each) for each in oarlock.load(file)] == [torch.Tensor, np.ndarray]
    file.write_bytes(pickle.dumps([Call(eval, "data", {"data": np.ones((2, 2), ">f4").T})]))
    assert oarlock.load(file)[0].equal(torch.ones(2, 2))


def test_loading_runs_no_code(tmp_path):
    for payload, words in [
        (Call(os.mkdir, str(tmp_path / "made")), "posix.mkdir"),
        (Call(eval, f"open({str(tmp_path / 'made')!r}, 'w')", {"data": 1}), "builtins.eval"),
        (np.array([None]), "type 'O8'"),
    ]:
        with pytest.raises(oarlock.CheckpointError, match=words):
            oarlock.load(io.BytesIO(pickle.dumps(payload)))
    assert not (tmp_path / "made").exists()


def test_bad_files_and_arguments(tmp_path):
    oarlock.save({"w": torch.ones(2)}, file := tmp_path / "file")
    torch.save({}, tmp_path / "torch")
    for call, words in [
        (lambda: oarlock.save({"w": Call}, file), "A type cannot be saved"),
        (lambda: oarlock.save(nn.Linear(1, 1), file), "state_dict"),
        (lambda: oarlock.save(torch.ones(1, dtype=torch.uint16), file), "uint16"),
        (lambda: oarlock.save({}, file, protocol=5), "2, 3 or 4"),
        (lambda: oarlock.save({}, tmp_path), "directory"),
        (lambda: oarlock.async_save([], file), "dict or a tensor"),
        (lambda: oarlock.load(file, return_numpi=True), "Did you mean 'return_numpy'"),
        (lambda: oarlock.load(tmp_path / "absent"), "There is no file"),
        (lambda: oarlock.load(tmp_path / "torch"), "Try torch.load"),
        (lambda: oarlock.load(io.BytesIO(file.read_bytes()[:-2])), "cut short"),
    ]:
        with pytest.raises(oarlock.OarlockError, match=words):
            call()
    assert oarlock.load(file)["w"].equal(torch.ones(2))


def test_a_save_follows_links_keeps_modes_and_clears_what_a_kill_left(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    (tmp_path / ".file.0123.oarlock-unfinished").write_text("half")
    oarlock.save({"w": torch.ones(2)}, tmp_path / "link")
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    assert "w" in oarlock.load(tmp_path / "file")


def test_async_saves_are_snapshots_and_in_order(tmp_path):
    class Slow(io.BytesIO):
        def write(self, data):
            assert go.wait(30)
            return super().write(data)

    go, weight = threading.Event(), torch.zeros(2)
    oarlock.async_save(weight, Slow())
    for _ in range(3):
        oarlock.async_save({"w": weight}, tmp_path / "file")
        weight += 1
    assert not (tmp_path / "file").exists()
    go.set()
    assert oarlock.load(tmp_path / "file")["w"].tolist() == [2, 2]
    oarlock.async_save(weight, tmp_path / "file" / "inside")
    with pytest.raises(oarlock.CheckpointError, match="Cannot save"):
        oarlock.clear_async_save_task_queue()


def test_a_mapping_may_make_its_items_on_demand(tmp_path):
    np.savez(tmp_path / "lazy.npz", *map(np.array, range(20)))
    with np.load(tmp_path / "lazy.npz") as lazy:
        oarlock.async_save(lazy, tmp_path / "file")
    assert [*map(int, oarlock.load(tmp_path / "file").values())] == [*range(20)]


def test_paddles_weights_go_into_a_wrapped_layer(ranks, tmp_path):
    def on_each_rank():
        def sharded(layer):
            optimizer = torch.optim.SGD(layer.parameters())
            return dist.group_sharded_parallel(layer, optimizer, "p_g_os", segment_size=0)[0]

        for wrap in (dist.DataParallel, nn.parallel.DistributedDataParallel, sharded):
            model = wrap(nn.Linear(2, 2, bias=False))
            oarlock.load_paddle_weights(model, tmp_path / "file")
            assert model(torch.eye(2)).equal(weight)

    oarlock.save({"weight": (weight := torch.arange(4.0).view(2, 2))}, tmp_path / "file")
    ranks(2, "shm").run(on_each_rank)
