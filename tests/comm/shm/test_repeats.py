"""The C core repeats a call that Python has checked, and keeps every check that can still fail."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch

import oarlock.distributed as dist
from oarlock import CollectiveMismatchError, CollectiveTimeoutError, RankLostError
from oarlock.comm.watch.heartbeat import current_heartbeat

CALLS = {
    "all_reduce": lambda x, y: dist.all_reduce(x),
    "reduce": lambda x, y: dist.reduce(x, 1, dist.ReduceOp.MAX),
    "broadcast": lambda x, y: dist.broadcast(x, 1),
    "all_gather": lambda x, y: dist.all_gather(list(x), y[0]),
    "all_gather into one": lambda x, y: dist.all_gather(x, y[0]),
    "gather": lambda x, y: dist.gather(y[0], list(x), 1),
    "scatter": lambda x, y: dist.scatter(x[0], list(y), 1),
    "reduce_scatter": lambda x, y: dist.reduce_scatter(x[0], list(y)),
    "alltoall": lambda x, y: dist.alltoall(list(x), list(y)),
    "alltoall_single": lambda x, y: dist.alltoall_single(x, y, [1, 1, 1], [1, 1, 1]),
    "barrier": lambda x, y: dist.barrier(),
}


def modules_run_by(call, *args):
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_globals["__name__"]))
    try:
        call(*args)
    finally:
        sys.setprofile(None)
    return {each for each in names if each.startswith("oarlock")}


def learned(group=None):
    """Return a tensor whose all-reduce the core will repeat."""
    dist.all_reduce(tensor := torch.zeros(5), group=group)
    modules = modules_run_by(dist.all_reduce, tensor, dist.ReduceOp.SUM, group)
    assert "oarlock.comm.shm.transport" not in modules
    return tensor


@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_skips_python_and_has_the_same_effects(ranks, name):
    def on_each_rank():
        torch.manual_seed(dist.get_rank())
        first = torch.randn(3, 7), torch.randn(3, 7)
        second = first[0].clone(), first[1].clone()
        assert "oarlock.comm.shm.transport" in modules_run_by(CALLS[name], *first)
        front = {"oarlock.comm.api.collectives", "oarlock.comm.world"}
        assert modules_run_by(CALLS[name], *second) == front
        torch.testing.assert_close(second, first, rtol=0, atol=0)
        assert [x._version > 0 for x in second] == [x._version > 0 for x in first]

    ranks(3, "shm").run(on_each_rank)


def test_a_tensor_that_only_looks_alike_is_not_repeated(ranks):
    def on_each_rank():
        dist.all_reduce(torch.ones(2, 2), dist.ReduceOp.MAX)
        rank = dist.get_rank()
        dist.all_reduce(strided := torch.full((2, 4), 1.0 + rank)[:, ::2], dist.ReduceOp.MAX)
        dist.all_reduce(negated := torch.full((2, 2), 1.0 + rank)._neg_view(), dist.ReduceOp.MAX)
        # PyTorch's AVG has the number of our MAX.
        dist.all_reduce(mean := torch.full((2, 2), 1.0 + rank), torch.distributed.ReduceOp.AVG)
        assert [x.unique().tolist() for x in (strided, negated, mean)] == [[2], [-1], [1.5]]
        with pytest.raises(TypeError, match="holds data"):
            dist.all_reduce(torch.ones(2, 2, device="meta"), dist.ReduceOp.MAX)

        conjugate = torch.full((1,), 1j).conj() if rank else torch.full((1,), 1j)
        dist.all_reduce(torch.full((1,), 1j))
        dist.all_reduce(conjugate)
        assert conjugate.item() == 0
        for _ in range(2):
            dist.all_gather(filled := [], torch.ones(0))
            assert len(filled) == 2

    ranks(2, "shm").run(on_each_rank)


def test_a_repeat_leaves_a_copy_on_write_copy_alone(ranks):
    def on_each_rank():
        copy = torch._lazy_clone(tensor := learned().fill_(1))
        dist.all_reduce(tensor)
        return tensor[0].item(), copy[0].item()

    assert ranks(2, "shm").run(on_each_rank) == [(2, 1)] * 2


def test_a_mismatch_names_both_lines_and_ends_the_group(ranks):
    def on_each_rank():
        group = dist.new_group()
        tensor = learned(group).fill_(1)
        dist.barrier(group)
        with pytest.raises(CollectiveMismatchError) as caught:
            dist.barrier(group) if dist.get_rank() else dist.all_reduce(tensor, group=group)
        assert tensor.eq(1).all()
        with pytest.raises(CollectiveMismatchError, match="An earlier failure"):
            dist.all_reduce(tensor, group=group)
        return str(caught.value)

    first, second = ranks(2, "shm").run(on_each_rank)
    assert first == second
    assert "collective 4 " in first
    assert first.count("test_repeats.py:") == 2


def test_a_repeat_waits_for_earlier_asynchronous_calls(ranks):
    def on_each_rank():
        tensor = learned()
        for _ in range(50):
            tasks = [dist.broadcast(tensor.fill_(dist.get_rank()), 1, sync_op=False)]
            tasks += [dist.all_reduce(torch.ones(9), sync_op=False) for _ in range(3)]
            dist.all_reduce(tensor)
            assert tensor.eq(2).all()
            assert all(each.is_completed() for each in tasks)

    ranks(2, "shm").run(on_each_rank)


def test_the_heartbeat_counts_repeats_and_shows_one_that_waits(ranks):
    def on_each_rank():
        tensor, seen = learned(), []
        (before,) = current_heartbeat(0, None).digests.values()
        for _ in range(40):
            dist.all_reduce(tensor)
        if dist.get_rank() == 0:
            threading.Timer(0.1, lambda: seen.append(current_heartbeat(0, None))).start()
        time.sleep(0.5 * dist.get_rank())
        dist.all_reduce(tensor)
        assert not current_heartbeat(0, None).pending
        return [(x.number - before.calls, x.call, y.recent) for y in seen for x in y.pending]

    text = "all_reduce(float32[5], SUM)"
    assert ranks(2, "shm").run(on_each_rank)[0] == [(41, text, [text] * 4)]


def interrupt_with(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    return previous


@pytest.mark.parametrize("fault", ["timeout", "departure", "Ctrl-C", "call in a handler"])
def test_a_wait_ends_as_it_would_in_python(ranks, fault):
    def on_each_rank():
        group = dist.new_group(timeout=timedelta(seconds=1 if fault == "timeout" else 60))
        tensor = learned(group)
        if dist.get_rank() == 0:
            error, words, handler = {
                "timeout": (CollectiveTimeoutError, r"rank 1 in all_reduce\(float32\[5\]", None),
                "departure": (RankLostError, "rank 1 destroyed the group", None),
                "Ctrl-C": (KeyboardInterrupt, None, signal.default_int_handler),
                "call in a handler": (
                    RuntimeError,
                    "signal handler",
                    lambda *_: dist.all_reduce(tensor, group=group),
                ),
            }[fault]
            previous = interrupt_with(handler or signal.SIG_IGN)
            with pytest.raises(error, match=words):
                dist.all_reduce(tensor, group=group)
            time.sleep(0.15)
            signal.signal(signal.SIGUSR1, previous)
            with pytest.raises(RuntimeError, match=r"An earlier failure|signal handler"):
                dist.all_reduce(tensor, group=group)
        elif fault == "departure":
            dist.destroy_process_group(group)
        dist.barrier()

    ranks(2, "shm").run(on_each_rank)


def test_repeats_leak_no_references(ranks):
    def on_each_rank():
        tensors = [torch.ones(2), torch.ones(2)]
        dist.all_gather(tensors, own := torch.ones(2))
        watched = [*tensors, own, own.dtype, dist.all_gather(tensors, own)]
        before = list(map(sys.getrefcount, watched))
        for _ in range(100):
            dist.all_gather(tensors, own)
        assert list(map(sys.getrefcount, watched)) == before

    ranks(2, "shm").run(on_each_rank)
