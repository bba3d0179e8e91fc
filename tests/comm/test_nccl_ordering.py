"""Whole jobs keep NCCL's rules of order, which are stricter than Gloo's.

NCCL has no tags, and any call may block its rank's stream until all its peers have made theirs. So
each job runs on Gloo, and its flight recorders are then replayed under those rules.
"""

from collections import deque
from typing import NamedTuple

import pytest
import torch
from torch import nn

import oarlock.distributed as dist
from oarlock.comm import world
from oarlock.comm.watch import flight_recorder
from oarlock.spmd.pipeline.schedules import SCHEDULE_MODES


class Call(NamedTuple):
    """All of `ranks` must make this call. A message's tag is part of its log's key."""

    ranks: list[int]
    log: str
    number: int


def recorded(job, *args):
    flight_recorder.RECORDER.trace = trace = deque()
    try:
        job(*args)
    finally:
        flight_recorder.RECORDER.trace = None
    return [(Call(log.ranks, log.key, record.number), str(record)) for log, record in trace]


def stuck_calls(recordings):
    """Let a call pass once it is the next of all its ranks. Return the calls that never do."""
    queues = [deque(each) for each in recordings]
    while True:
        heads = [each[0][0] if each else None for each in queues]
        ready = next((x for x in heads if x and all(heads[rank] == x for rank in x.ranks)), None)
        if ready is None:
            return {rank: each[0][1] for rank, each in enumerate(queues) if each}
        for rank in ready.ranks:
            queues[rank].popleft()


def assert_keeps_the_rules(pool, job, *args, makes):
    recordings = pool.run(recorded, job, *args)
    for recording in recordings:
        assert set(makes.split()) <= {text.partition("(")[0] for _, text in recording}
    assert stuck_calls(recordings) == {}


class Net(nn.Module):
    """Its skip connection and its tied head send messages between stages that are not neighbors."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(13, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))

    def forward(self, tokens, route=range(8)):
        x = first = self.embed(tokens)
        for index in route:
            x = x + self.layers[index](x).tanh()
        return (x + first) @ self.embed.weight.T


def by_hand(level):
    model, rank = Net(), dist.get_rank()
    optimizer = torch.optim.AdamW(model.parameters())
    if level:
        options = {"segment_size": 9, "buffer_max_size": 72}
        model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, level, **options)
    else:
        model = dist.DataParallel(model, comm_buffer_size=3e-4, find_unused_parameters=True)
    for route in (range(8), range(8), range(rank, 8, 2), range(8)):
        model(torch.arange(3) + rank, route).square().mean().backward()
        dist.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def captured(settings):
    model, tokens = Net(), torch.arange(13).repeat(2)
    optimizer = torch.optim.AdamW(model.parameters())
    strategy = dist.Strategy({**settings, "clip_norm": 1.0})
    step = dist.to_static(model, None, nn.CrossEntropyLoss(), optimizer, strategy)
    for _ in range(2):
        step(tokens, tokens)


ZERO_3 = {"sharding": {"enable": True, "stage": 3}}


def test_data_parallel(ranks):
    assert_keeps_the_rules(ranks(4, "gloo"), by_hand, None, makes="all_reduce")


def test_hand_made_zero_3(ranks):
    assert_keeps_the_rules(ranks(4, "gloo"), by_hand, "p_g_os", makes="all_gather reduce_scatter")


def test_a_sharded_step(ranks):
    assert_keeps_the_rules(ranks(4, "gloo"), captured, ZERO_3, makes="all_gather reduce_scatter")


@pytest.mark.quick_with(stages=4)
@pytest.mark.parametrize("stages", [4, 2])
@pytest.mark.parametrize("mode", {each: name for name, each in SCHEDULE_MODES.items()}.values())
def test_each_pipeline_schedule(ranks, mode, stages):
    pipeline = {"enable": True, "schedule_mode": mode, "pp_degree": stages, "accumulate_steps": 6}
    settings = {"pipeline": pipeline} | (ZERO_3 if stages == 2 else {})
    assert_keeps_the_rules(ranks(4, "gloo"), captured, settings, makes="send recv")


@pytest.mark.thorough
@pytest.mark.parametrize("size", [8, 16])
def test_a_large_job_of_stages_with_zero_3(ranks, size):
    settings = {"pipeline": {"enable": True, "pp_degree": 4, "accumulate_steps": 4}} | ZERO_3
    makes = "send recv all_gather reduce_scatter"
    assert_keeps_the_rules(ranks(size, "gloo", timeout=100), captured, settings, makes=makes)


def sends_before_receives(group):
    peer = group.rank ^ 1
    return group.send(torch.ones(1), peer, 0, False), group.recv(torch.ones(1), peer, 0, False)


def tags_out_of_order(group):
    call, tags = (group.recv, (2, 1)) if group.rank % 2 else (group.send, (1, 2))
    return [call(torch.ones(1), group.rank ^ 1, tag, False) for tag in tags]


def groups_out_of_order(group):
    groups = [group, world.member_transport(world.group_of(group.ranks, "other"))]
    order = groups[:: 1 if group.rank else -1]
    return [each.all_reduce(torch.ones(1), dist.ReduceOp.SUM, False) for each in order]


@pytest.mark.parametrize("start", [sends_before_receives, tags_out_of_order, groups_out_of_order])
def test_a_job_that_only_gloo_can_finish_is_caught(ranks, start):
    def job():
        for task in start(world.member_transport(None)):
            task.wait()

    assert len(stuck_calls(ranks(4, "gloo").run(recorded, job))) == 4
