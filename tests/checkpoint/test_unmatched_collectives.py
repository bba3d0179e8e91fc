"""A save is not committed unless all earlier collectives have matched."""

import contextlib
import os
import time

import pytest
import torch

import oarlock
import oarlock.distributed as dist
from oarlock.testing import Ranks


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


def test_a_call_that_failed_with_nobody_waiting_is_never_saved(ranks, tmp_path):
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
