"""Frozen weights are written once, and every checkpoint is complete and right all the same."""

import os
import shutil

import pytest
import torch
from torch import nn

import oarlock.distributed as dist
from oarlock.checkpoint import frozen


@pytest.fixture(autouse=True)
def no_earlier_saves():
    frozen._recent.clear()


def model_of(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(700, 500).requires_grad_(False), nn.Linear(500, 1))


def bytes_on_disk(folder):
    files = {each.st_ino: each.st_size for each in map(os.stat, folder.rglob("*.safetensors"))}
    return sum(files.values()) / (4 * 700 * 500)


def assert_holds(folder, expected):
    dist.load_state_dict({"model": (model := model_of(9))}, folder, random_state=False)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.quick_with(way="to_static", in_background=True)
@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("way", ["to_static", "os", "p_g_os"])
def test_a_run_writes_them_once(ranks, tmp_path, way, in_background):
    def train_until(last):
        model = model_of(0)
        optimizer = torch.optim.Adam(model.parameters())
        if way == "to_static":
            strategy = dist.Strategy({"sharding": {"enable": True, "stage": 3}})
            state = {
                "model": (model := dist.to_static(model, None, torch.sum, optimizer, strategy))
            }
            model(torch.ones(4, 700))
        else:
            model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, way)
            state = {"model": model, "optimizer": optimizer}
        checkpointer = dist.Checkpointer(tmp_path, state, keep=3, async_save=in_background)
        for step in range(checkpointer.resume() + 1, last + 1):
            loss = model(torch.ones(4, 700)).sum()
            if way != "to_static":
                loss.backward()
                optimizer.step()
            checkpointer.save(step)
        checkpointer.wait()
        return model.gather_model().state_dict()

    ranks(3).run(train_until, 2)
    ranks(3).run(lambda: frozen._recent.clear())  # as after a restart
    expected = ranks(3).run(train_until, 4)[0]
    assert 1 < bytes_on_disk(tmp_path) < 1.1
    (tmp_path / "step-00000004").rename(tmp_path / "moved")
    for folder in tmp_path.glob("step-*"):
        shutil.rmtree(folder)
    assert_holds(tmp_path / "moved", expected)


def test_a_frozen_weight_that_has_changed_is_written(tmp_path):
    state = {"model": (model := model_of(0)), "teacher": model_of(1)}
    dist.save_state_dict(state, tmp_path / "before")
    model[0].bias.detach().numpy()[-1] += 1  # the file's last bytes, and PyTorch counts no write
    dist.save_state_dict(state, tmp_path / "after")
    assert 3 < bytes_on_disk(tmp_path) < 3.1
    assert_holds(tmp_path / "before", model_of(0).state_dict())
    assert_holds(tmp_path / "after", model.state_dict())


@pytest.mark.parametrize("fault", ["none", "damaged", "cut", "removed", "no links"])
@pytest.mark.parametrize("target", ["first", "second"])
def test_a_save_does_not_depend_on_the_last(tmp_path, monkeypatch, fault, target):
    def refuse(*_):
        raise PermissionError

    dist.save_state_dict(state := {"model": model_of(0)}, tmp_path / "first")
    file = max((tmp_path / "first").iterdir(), key=lambda each: each.stat().st_size)
    os.link(file, witness := tmp_path / "witness")
    os.utime(file, (0, 0))
    if fault in ("damaged", "cut"):
        file.write_bytes(file.read_bytes()[:-2] + b"!!" * (fault == "damaged"))
    elif fault == "removed":
        shutil.rmtree(tmp_path / "first")
    elif fault == "no links":
        monkeypatch.setattr(os, "link", refuse)
    dist.save_state_dict(state, tmp_path / target)
    assert_holds(tmp_path / target, state["model"].state_dict())
    files = list((tmp_path / target).iterdir())
    assert any(map(witness.samefile, files)) == (fault == "none")
    assert len(files) == 3
    assert all(each.stat().st_mtime for each in files)
