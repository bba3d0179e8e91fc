"""No silent hang. The timeout is half an hour, so without the watchdog these would hang."""

import contextlib
import gc
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import ones

import oarlock
import oarlock.distributed as dist
from oarlock import CollectiveMismatchError, CollectiveTimeoutError, RankLostError
from oarlock.comm.watch.heartbeat import current_heartbeat


@contextlib.contextmanager
def flags(**values):
    values = {f"FLAGS_{name}": value for name, value in values.items()}
    before = oarlock.get_flags(list(values))
    oarlock.set_flags(values)
    try:
        yield
    finally:
        oarlock.set_flags(before)


def start_afresh():
    with contextlib.suppress(CollectiveMismatchError):
        dist.destroy_process_group()
    dist.init_parallel_env()
    dist.all_reduce(total := ones(1))
    assert total == dist.get_world_size()


@pytest.mark.quick_with(backend="shm")
def test_a_slow_rank_is_reported_once_and_not_killed(ranks, backend):
    def dawdle():
        time.sleep(3.5)

    def on_each_rank():
        with flags(stall_seconds=1.0), contextlib.redirect_stderr(said := io.StringIO()):
            dist.barrier()
            if dist.get_rank() == 2:
                dawdle()
            dist.all_reduce(total := ones(3))
        assert (total == 3).all()
        return said.getvalue()

    (report,) = filter(None, ranks(3, backend).run(on_each_rank))
    assert report.count("The job has stalled.") == 1
    for words in ("Call 2 of the group of ranks 0-2", "all_reduce(float32[3], SUM)", ": busy."):
        assert words in report
    assert "Waiting: ranks 0, 1\n  Missing: rank 2\n" in report
    assert report.endswith("in dawdle\n")


@pytest.mark.quick_with(backend="shm")
def test_ranks_that_wait_for_each_other_in_different_calls_are_reported(ranks, backend):
    def on_each_rank():
        group = dist.new_group(timeout=timedelta(seconds=3.5))
        with (
            flags(stall_seconds=1.0),
            contextlib.redirect_stderr(said := io.StringIO()),
            pytest.raises((CollectiveTimeoutError, RankLostError)),
        ):
            dist.recv(ones(1), 0, group) if dist.get_rank() else dist.barrier(group)
        start_afresh()
        return said.getvalue()

    report = "".join(ranks(2, backend).run(on_each_rank))
    assert "waiting in another call, of the messages from rank 0 to rank 1" in report
    assert "waiting in another call, of the group of ranks 0, 1" in report


# What ranks 0 and 1 do, and what rank 2 does.
DISAGREEMENTS = {
    "operation": (lambda: dist.all_reduce(ones(4)), lambda: dist.broadcast(ones(4), 0)),
    "reduce op": (lambda: dist.all_reduce(ones(4)), lambda: dist.all_reduce(ones(4), "max")),
    "dtype": (lambda: dist.all_reduce(ones(4)), lambda: dist.all_reduce(ones(4).int())),
    "shape": (lambda: dist.all_gather([], ones(2, 3)), lambda: dist.all_gather([], ones(3, 2))),
}


@pytest.mark.quick_with(case="shape")
@pytest.mark.parametrize("beforehand", [False, True])
@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_on_gloo_every_rank_hears_of_a_mismatch_and_can_start_afresh(ranks, case, beforehand):
    def go_on_until_it_shows():
        DISAGREEMENTS[case][dist.get_rank() == 2]()
        while not beforehand:
            dist.barrier()

    def on_each_rank():
        with flags(check_collectives=beforehand), pytest.raises(CollectiveMismatchError) as caught:
            go_on_until_it_shows()
        start_afresh()
        return str(caught.value)

    (report,) = set(ranks(3, "gloo").run(on_each_rank))
    first, most, odd = report.splitlines()[:3]
    assert first == "The ranks disagree on call 1 of the group of ranks 0-2."
    assert (most[:14], odd[:14]) == ("  ranks 0, 1: ", "  rank 2:     ")
    assert __file__ in most


@pytest.mark.thorough
def test_in_a_large_group_the_last_rank_to_leave_compares_the_sizes(ranks):
    def on_each_rank():
        with mock.patch("oarlock.comm.watch.mismatches._MOST_PEERS", 2):
            rank = dist.get_rank()
            pieces = [torch.empty(3, 2) for _ in range(4)] if rank == 0 else None
            dist.gather(ones(2, 3) if rank == 2 else ones(3, 2), pieces)
            try:
                dist.destroy_process_group()
            except CollectiveMismatchError as error:
                return str(error)
        return ""

    assert "The ranks disagree on call 1" in "".join(ranks(4, "gloo").run(on_each_rank))


def test_on_gloo_a_rank_that_runs_out_of_batches_is_named(ranks):
    def on_each_rank():
        dist.all_reduce(ones(1))
        if dist.get_rank() != 2:
            with pytest.raises(
                RankLostError, match=r"rank 2 .* after 1 call\. It may have run out"
            ):
                dist.all_reduce(ones(1))

    ranks(3, "gloo").run(on_each_rank)


def test_the_timeline_shows_the_straggler(ranks, backend, tmp_path):
    def on_each_rank():
        with flags(timeline=str(tmp_path / "timeline.json")):
            start_afresh()
        if dist.get_rank() == 1:
            while not all((tmp_path / each).exists() for each in "02"):
                time.sleep(0.01)
        task = dist.all_gather([], torch.zeros(5), sync_op=False)
        (tmp_path / str(dist.get_rank())).touch()
        task.wait()
        dist.destroy_process_group()

    ranks(3, backend).run(on_each_rank)
    events = json.loads((tmp_path / "timeline.json").read_text())
    starts = {each["pid"]: each["ts"] for each in events if each["name"] == "all_gather"}
    assert (sorted(starts), max(starts, key=starts.get)) == ([0, 1, 2], 1)


@pytest.mark.thorough
def test_a_rank_that_is_late_for_a_new_group_is_reported(ranks, backend):
    def on_each_rank():
        with flags(stall_seconds=0.5), contextlib.redirect_stderr(said := io.StringIO()):
            dist.barrier()
            time.sleep(2 * (dist.get_rank() == 0))
            dist.new_group()
        return said.getvalue()

    report = "".join(ranks(3, backend).run(on_each_rank))
    assert report.count("rank 0 has not joined the group of ranks 0-2") == 1


def test_a_heartbeat_reads_the_stack_of_a_running_thread_while_garbage_is_collected(ranks):
    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0)

    def descend_in_other_frames(depth, *padding):
        return descend_in_other_frames(depth - 1, depth) if depth else time.sleep(0)

    def let_others_run(phase, counts):  # as the finalizer of a tensor or a file does
        time.sleep(0)

    def stack_at(threshold):
        gc.set_threshold(threshold)
        return current_heartbeat(0, None).stack

    def on_each_rank():
        thresholds = gc.get_threshold()
        gc.callbacks.append(let_others_run)
        with ThreadPoolExecutor(1) as thread:
            stacks = [thread.submit(stack_at, 1 + each % 20) for each in range(400)]
            while not stacks[-1].done():
                descend(30)
                descend_in_other_frames(20)
        gc.callbacks.remove(let_others_run)
        gc.set_threshold(*thresholds)
        return [each.result() for each in stacks]

    [stacks] = ranks(1, "shm").run(on_each_rank)
    assert all(stacks)
    assert any(stack[-1].endswith("in descend") for stack in stacks)
