"""Ranks that disagree all hear of it, with each rank's call and source line."""

import inspect

import pytest
import torch
from torch import ones

import oarlock.distributed as dist
from oarlock import CollectiveMismatchError

# What ranks 0 and 1 do, what rank 2 does, and how the report words each.
DISAGREEMENTS = {
    "operation": (
        lambda: dist.all_reduce(ones(4)),
        lambda: dist.broadcast(ones(4), 0),
        "all_reduce(float32[4], SUM)",
        "broadcast(float32[4], src=0)",
    ),
    "barrier": (
        lambda: dist.all_reduce(ones(0)),
        lambda: dist.barrier(),
        "all_reduce(float32[0], SUM)",
        "barrier()",
    ),
    "reduce op": (
        lambda: dist.all_reduce(ones(4)),
        lambda: dist.all_reduce(ones(4), dist.ReduceOp.MAX),
        "all_reduce(float32[4], SUM)",
        "all_reduce(float32[4], MAX)",
    ),
    "root": (
        lambda: dist.reduce(ones(4), 0),
        lambda: dist.reduce(ones(4), 2),
        "reduce(float32[4], SUM, dst=0)",
        "reduce(float32[4], SUM, dst=2)",
    ),
    "dtype": (
        lambda: dist.all_reduce(ones(4)),
        lambda: dist.all_reduce(ones(4).int()),
        "all_reduce(float32[4], SUM)",
        "all_reduce(int32[4], SUM)",
    ),
    "shape of equal size": (
        lambda: dist.all_gather([], ones(2, 3)),
        lambda: dist.all_gather([], ones(3, 2)),
        "all_gather(float32[2, 3])",
        "all_gather(float32[3, 2])",
    ),
    "number of rounds": (
        lambda: dist.all_reduce(ones(10**6)),
        lambda: dist.all_reduce(ones(1)),
        "all_reduce(float32[1000000], SUM)",
        "all_reduce(float32[1], SUM)",
    ),
    "a size that only the root knows": (
        lambda: dist.gather(ones(2), [ones(2), ones(2), ones(3)], 2),
        lambda: dist.gather(ones(3), [ones(2), ones(1), ones(3)], 2),
        "gather(sends float32[2], dst=2)",
        "gather(sends float32[3], receives [float32[2], float32[1], float32[3]], dst=2)",
    ),
    "split sizes": (
        lambda: dist.alltoall_single(ones(3), ones(3)),
        lambda: dist.alltoall_single(ones(3), ones(3), [2, 0, 1]),
        "alltoall_single(sends float32[1], receives float32[1])",
        "alltoall_single(sends [float32[2], float32[0], float32[1]], receives float32[1])",
    ),
    "in the background": (
        lambda: dist.all_reduce(ones(4), sync_op=False).wait(),
        lambda: dist.all_reduce(ones(5), sync_op=False).wait(),
        "all_reduce(float32[4], SUM)",
        "all_reduce(float32[5], SUM)",
    ),
    "through torch.distributed": (
        lambda: torch.distributed.all_reduce(ones(4)),
        lambda: torch.distributed.all_reduce(ones(4).double()),
        "all_reduce(float32[4], SUM)",
        "all_reduce(float64[4], SUM)",
    ),
}


def site(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1]}"


def report_of(call):
    with pytest.raises(CollectiveMismatchError) as caught:
        call()
    return str(caught.value)


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_every_rank_gets_the_same_report(ranks, case):
    most, odd, most_say, odd_says = DISAGREEMENTS[case]
    reports = ranks(3, "shm").run(lambda: report_of(odd if dist.get_rank() == 2 else most))
    assert len(set(reports)) == 1
    assert reports[0].splitlines()[:3] == [
        "The ranks disagree on collective 1 of the group of ranks 0-2.",
        f"  ranks 0, 1: {most_say}   {site(most)}",
        f"  rank 2:     {odd_says}   {site(odd)}",
    ]


def test_nothing_is_written_and_only_that_group_ends(ranks):
    def on_each_rank():
        group = dist.new_group()
        tensor = ones(100_000 + dist.get_rank())
        report = report_of(lambda: dist.all_reduce(tensor, group=group))
        assert (tensor == 1).all()
        assert report in report_of(lambda: dist.barrier(group))
        dist.destroy_process_group(group)
        dist.barrier(dist.new_group())

    ranks(2, "shm").run(on_each_rank)


def test_a_wrong_message_is_reported_at_both_ends(ranks):
    def send():
        dist.send(ones(4), 1)
        dist.barrier()

    def receive():
        dist.recv(ones(4).int(), 0)

    reports = ranks(2, "shm").run(lambda: report_of(receive if dist.get_rank() else send))
    assert reports[0] == reports[1]
    lines = [inspect.getsourcelines(each)[1] + 1 for each in (send, receive)]
    sent, expected = reports[0].splitlines()[1:3]
    assert sent.startswith("  rank 0: send(float32[4], dst=1)")
    assert sent.endswith(f"test_mismatches.py:{lines[0]}")
    assert expected == f"  rank 1: recv(int32[4], src=0)   {__file__}:{lines[1]}"


def test_a_mismatch_that_nobody_waited_for_is_still_reported(ranks):
    def on_each_rank():
        dist.all_reduce(ones(1 + dist.get_rank()), sync_op=False)
        with pytest.warns(RuntimeWarning, match="nothing waited for it. The ranks disagree"):
            dist.destroy_process_group()

    ranks(2, "shm").run(on_each_rank)
