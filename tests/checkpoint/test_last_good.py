"""A checkpoint that was good is never replaced by one that is not."""

import contextlib
import json
import math
import os
import subprocess
import sys
import time
import warnings

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import oarlock
import oarlock.distributed as dist
from oarlock.checkpoint.manifest import MANIFEST, Manifest
from oarlock.cli import main
from oarlock.testing import Ranks


def resumed(checkpointer):
    with warnings.catch_warnings(record=True, action="always") as said:
        return checkpointer.resume(), [str(each.message) for each in said]


@pytest.mark.parametrize("in_background", [False, True])
def test_the_last_finite_one_stays_and_is_resumed(ranks, tmp_path, in_background):
    def on_each_rank():
        rows = dist.shard_tensor(torch.zeros(7, 2), dist.ProcessMesh(range(3)), [dist.Shard(0)])
        for steps in (range(1, 6), range(6, 8)):  # a job that goes on without resuming forgets none
            kept = dist.Checkpointer(tmp_path, w=rows, keep=2, async_save=in_background)
            for step in steps:
                rows.to_local().fill_(math.nan if step > 3 and dist.get_rank() == 2 else step)
                kept.save(step)
            kept.wait()
        assert kept.steps() == [3, 6, 7]
        step, said = resumed(kept)
        assert (step, rows.to_local().unique().tolist()) == (3, [3])
        for step in (4, 5, 8, 9):
            kept.save(step)
        kept.wait()
        assert kept.steps() == [8, 9]
        return said

    said = ranks(3, "shm").run(on_each_rank)[0]
    assert len(said) == 2
    assert "step-00000007. It has a NaN or an infinity in w" in said[0]


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "bfloat16", "float16", "float8_e5m2", "complex64"]
)
def test_a_folder_keeps_its_finite_checkpoint(tmp_path, dtype, bad):
    def state(last):
        return {"w": torch.tensor([-largest, largest, last], dtype=torch.float64).to(dtype)}

    largest = torch.finfo(dtype := getattr(torch, dtype)).max
    for last in (1, 2):
        dist.save_state_dict(state(last), tmp_path)
    with pytest.raises(oarlock.CheckpointError, match=r"infinity in w,.*That checkpoint stays"):
        dist.save_state_dict(state(bad), tmp_path)
    dist.load_state_dict(loaded := {}, tmp_path)
    assert loaded["w"][2].item() == 2
    assert len(os.listdir(tmp_path)) == 2


def test_infinities_that_are_meant_hold_nothing_back(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.zeros(3))
    state = {"model": model, "best": torch.tensor(1.0), "last": 1.0}
    state["distances"] = torch.tensor([0, math.inf])
    kept = dist.Checkpointer(tmp_path / "steps", state, keep=1)
    for step in (1, 2, 3):
        kept.save(step)
        dist.save_state_dict(state, tmp_path / "latest")
        model.mask[0], state["best"], state["last"] = -math.inf, torch.tensor(math.inf), math.nan
    assert (kept.steps(), resumed(kept)) == ([3], (3, []))

    model.mask[1] = math.nan
    kept.save(4)
    assert (kept.steps(), resumed(kept)[0]) == ([3, 4], 3)


def test_nor_do_merged_gradients_that_loss_scaling_will_skip(tmp_path):
    model = nn.Linear(2, 1)
    settings = {
        "amp": {"enable": True, "dtype": "float16", "init_loss_scaling": 1.0},
        "gradient_merge": {"enable": True, "k_steps": 3},
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = dist.to_static(model, None, nn.MSELoss(), optimizer, dist.Strategy(settings))
    kept = dist.Checkpointer(tmp_path, model=step, keep=1)
    for number, size in enumerate([1.0, 1e6], 1):
        step(torch.full([2, 2], size), torch.zeros(2, 1))
        kept.save(number)
    assert Manifest.read(kept.path(2)).not_finite
    assert (kept.steps(), resumed(kept)) == ([2], (2, []))


def test_an_optimizers_state_can_diverge_alone(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    kept = dist.Checkpointer(tmp_path, model=model, optimizer=optimizer, keep=1)
    for step, size in enumerate([1.0, 1e30, 1.0], 1):
        model(torch.tensor([size])).backward()
        optimizer.step()
        kept.save(step)
    assert model.weight.isfinite().all()
    assert (kept.steps(), resumed(kept)[0]) == ([1, 3], 1)


@pytest.mark.parametrize("shape", [[], [2]])
def test_optimizer_state_that_first_appears_infinite_has_diverged(tmp_path, shape):
    model = nn.ParameterList([torch.ones(shape)])
    optimizer = torch.optim.Adam(model.parameters())
    kept = dist.Checkpointer(tmp_path / "steps", model=model, optimizer=optimizer, keep=1)
    kept.save(0)
    dist.save_state_dict(kept.state, tmp_path / "latest")
    for step in (1, 2):
        (model[0] * 1e30).sum().backward()
        optimizer.step()
        kept.save(step)
    assert model[0].isfinite().all()
    with pytest.raises(oarlock.CheckpointError, match=r"optimizer\.state\.model\.0\.exp_avg_sq"):
        dist.save_state_dict(kept.state, tmp_path / "latest")
    assert (kept.steps(), resumed(kept)[0]) == ([0, 2], 0)
    assert not optimizer.state


def test_state_that_is_rightly_infinite_may_appear_late(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("per_channel_min", torch.empty(0))
    model.register_buffer("unset", torch.tensor(math.nan))
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    kept = dist.Checkpointer(tmp_path / "steps", state, keep=1)
    for step in (0, 1):
        kept.save(step)
        dist.save_state_dict(state, tmp_path / "latest")
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.state[model.weight]["best"] = torch.tensor(math.inf)
        model.per_channel_min = torch.full([2], math.inf)
        model.register_buffer("mask", torch.full([2], -math.inf))
        model.register_buffer("min_val", torch.tensor(math.inf))
        state["scheduler"] = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        state["best_by_class"] = torch.full([3], math.inf)
    assert (kept.steps(), resumed(kept)) == ([1], (1, []))


def test_the_checkpoint_that_stays_has_not_diverged_in_another_tensor(tmp_path):
    model = nn.Linear(1, 1)
    model.register_buffer("scale", torch.tensor(1.0))
    kept = dist.Checkpointer(tmp_path, model=model, keep=1)
    for step, (scale, bias) in enumerate([(1, 1), (math.nan, 1), (1, math.nan)], 1):
        model.scale.fill_(scale)
        model.bias.data.fill_(bias)
        kept.save(step)
    assert resumed(kept)[0] == 1


def test_checkpoints_that_do_not_say_are_read_to_find_out(tmp_path):
    state = {"w": torch.zeros(2), "mask": torch.full([2], -math.inf)}
    kept = dist.Checkpointer(tmp_path, state, keep=1)
    for step, value in enumerate([1, 2, math.nan], 1):
        state["w"].fill_(value)
        dist.save_state_dict(state, kept.path(step))
        assert "not_finite" not in json.loads((kept.path(step) / MANIFEST).read_bytes())
    assert "step-00000002" in CliRunner().invoke(main, ["checkpoint", "show", str(tmp_path)]).output
    kept.save(4)
    assert Manifest.read(kept.path(4)).not_finite == ["mask", "w"]
    assert kept.steps() == [2, 4]
    dist.save_state_dict(state, kept.path(5))
    assert (resumed(kept)[0], state["w"][0]) == (2, 2)


def reduce_as_other_dtypes(group):
    if group.is_member():
        dist.all_reduce(
            torch.ones(4, dtype=(torch.float32, torch.int32)[group.rank % 2]), group=group
        )


def reduce_in_a_group_that_is_then_destroyed(group):
    reduce_as_other_dtypes(group)
    dist.destroy_process_group(group)


def send_another_dtype(group):
    if dist.get_rank() == 1:
        dist.send(torch.ones(4), 2)
    elif dist.get_rank() == 2:
        dist.recv(torch.ones(4, dtype=torch.int32), 1)


@pytest.mark.quick_with(in_background=False)
@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize(
    ("mistake", "erring", "savers"),
    [
        (reduce_as_other_dtypes, [0, 1, 2], [0, 1, 2]),
        (reduce_in_a_group_that_is_then_destroyed, [1, 2], [0, 1, 2]),
        (send_another_dtype, [1, 2], [0, 1, 2]),
        (reduce_as_other_dtypes, [0, 1], [0]),
    ],
)
def test_a_call_that_did_not_match_is_never_saved(
    ranks, tmp_path, mistake, erring, savers, in_background
):
    def on_each_rank():
        group, saving = dist.new_group(erring), dist.new_group(savers)
        options = {"keep": 1, "async_save": in_background, "process_group": saving}
        if saving.is_member():
            (kept := dist.Checkpointer(tmp_path, w=torch.ones(2), **options)).save(1)
            kept.wait()
        dist.barrier()
        if not saving.is_member():
            with contextlib.suppress(oarlock.CollectiveMismatchError):
                mistake(group)
                dist.destroy_process_group()
            return
        with pytest.raises(oarlock.CollectiveMismatchError, match="int32"):  # noqa: PT012
            mistake(group)
            kept.save(2)
        kept.wait()
        with contextlib.suppress(oarlock.CollectiveMismatchError):
            dist.destroy_process_group()

    with Ranks(3, "gloo") as own:  # a mismatch marks its processes
        own.run(on_each_rank)
    assert dist.Checkpointer(tmp_path, w=torch.ones(2)).steps() == [1]


def test_nor_is_one_that_failed_with_nobody_waiting(ranks, tmp_path):
    def on_each_rank():
        group = dist.new_group()
        task = dist.all_reduce(torch.ones(1 + dist.get_rank()), group=group, sync_op=False)
        while not task.is_completed():
            time.sleep(0.01)
        for call in (lambda: dist.save_state_dict({"step": 1}, tmp_path), task.wait):
            with pytest.raises(oarlock.CollectiveMismatchError):
                call()

    ranks(2, "shm").run(on_each_rank)
    assert not os.listdir(tmp_path)


def test_calls_under_way_and_ranks_that_do_not_save_are_no_mismatch(ranks, tmp_path):
    def on_each_rank():
        rank, other, alone = dist.get_rank(), dist.new_group(), dist.new_group([1])
        dist.alltoall_single(torch.empty(3), torch.ones(3), group=other)
        total = torch.ones(2)
        early = dist.all_reduce(total, group=other, sync_op=False) if rank == 0 else None
        dist.save_state_dict({"step": 1}, tmp_path / "all")
        if rank == 1:
            dist.save_state_dict({"step": 2}, tmp_path / "one", alone)
        early.wait() if early else dist.all_reduce(total, group=other)
        assert total.tolist() == [3, 3]

    ranks(3, "gloo").run(on_each_rank)
    dist.load_state_dict(state := {}, tmp_path / "one")
    assert state == {"step": 2}


def test_a_folder_has_one_writer_and_any_readers(ranks, tmp_path):
    def other_job(saves):
        kept = dist.Checkpointer(tmp_path, {"job": None})
        if (step := kept.resume()) and saves:
            kept.maybe_save(step + 1, every=100)
        return step, kept.state["job"]

    ours = dist.Checkpointer(tmp_path, {"job": "ours"})
    ours.save(1)
    dist.Checkpointer(tmp_path, {"job": "ours too"}).save(2)
    assert ranks(2, "shm").run(other_job, saves=False) == [(2, "ours too")] * 2
    with pytest.raises(RuntimeError, match=f"another job .*process {os.getpid()} on"):
        ranks(2, "shm").run(other_job, saves=True)
    del ours
    assert len(os.listdir(tmp_path)) == 2
    ranks(2, "shm").run(other_job, saves=True)


def test_without_locks_the_job_that_came_last_keeps_the_folder(tmp_path):
    (kept := dist.Checkpointer(tmp_path, {"step": 1}, keep=1)).save(1)
    (tmp_path / ".oarlock-owner").write_text('{"process": "process 7 on elsewhere"}')
    with pytest.raises(oarlock.CheckpointError, match="process 7 on elsewhere"):
        kept.save(2)
    assert kept.steps() == [1]


def test_a_checkpoint_is_not_removed_under_its_reader(tmp_path):
    class SavesMeanwhile:
        def state_dict(self):
            writer.save(2)
            return {}

        def load_state_dict(self, state):
            pass

    writer = dist.Checkpointer(tmp_path, {"w": torch.ones(2), "other": {}}, keep=1)
    writer.save(1)
    assert (
        dist.Checkpointer(tmp_path, w=(w := torch.zeros(2)), other=SavesMeanwhile()).resume() == 1
    )
    assert w.all()
    writer.save(3)
    assert writer.steps() == [3]


@pytest.mark.jobs
def test_a_killed_job_and_a_frozen_earlier_start_let_go(tmp_path, monkeypatch):
    script = """
import os, sys, time, oarlock.distributed as dist
(kept := dist.Checkpointer(sys.argv[1], {"step": 1})).save(int(sys.argv[2]))
if os.fork():
    print(flush=True)
sys.stdin.read()
"""

    def owner(step):
        command = [sys.executable, "-c", script, tmp_path, str(step)]
        job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert job.stdout.readline()
        return job

    with owner(1) as job:  # its forked child lives on, as a loader's worker would
        job.kill()
        dist.Checkpointer(tmp_path, {"step": 2}).save(2)
    monkeypatch.setenv("OARLOCK_STORE", "127.0.0.1:1")
    with owner(3):
        with pytest.raises(oarlock.CheckpointError, match="another job"):
            dist.Checkpointer(tmp_path, {"step": 4}).save(4)
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
        dist.Checkpointer(tmp_path, {"step": 4}).save(4)
