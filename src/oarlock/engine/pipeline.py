"""Runs a stage's program for each micro-batch, in the turns that the schedule gives them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.comm.task import Task
from oarlock.comm.transport import Transport
from oarlock.planner.plans import Plan
from oarlock.program.program import Program, When, type_of, when_of
from oarlock.program.turns import MicroBatch
from oarlock.spmd.partition import SEED
from oarlock.spmd.schedules import Schedule
from oarlock.spmd.stages import OPENING, Arrival, Chunks

#: Not 0, which the user's own messages have by default.
_TAG = 7007


class Pipeline:
    """A receive is posted when its message is due to be sent, so no send waits for long."""

    def __init__(
        self,
        plan: Plan,
        local: Program,
        chunks: Chunks,
        across: Transport,
        trains: bool,
        device: torch.device,
    ) -> None:
        assert plan.pipeline is not None
        self._across, self._device, self._count = across, device, plan.pipeline.micro_batches
        virtual_stages = len(chunks.first_spans) // chunks.stages
        schedule = Schedule(
            plan.pipeline.schedule, chunks.stages, virtual_stages, self._count, trains
        )
        receives = defaultdict(list)
        for node in sorted((x for x in local.calls() if "arrival" in x.meta), key=_arrival):
            receives[_arrival(node)[:2]].append(node)
        everyones = [(0, OPENING, stage) for stage in range(chunks.stages)] + [
            (each, chunks.section_of(chunk, is_backward), chunk % chunks.stages)
            for each, chunk, is_backward in schedule.in_one_order()
        ]
        #: In order: a micro-batch with the receives to post for it, or with None to run it on.
        self._agenda: list[tuple[int, list[fx.Node] | None]] = []
        for each, section, stage in everyones:
            due = [x for x in receives[section, stage] if self._runs(x, each)]
            if stage == across.rank or due:
                self._agenda.append((each, None if stage == across.rank else due))

    def run(
        self, function: Callable[..., Generator[None, None, Any]], inputs: Mapping[str, Any]
    ) -> Any:
        post, shared = _Post(self._across, self._device), dict[str, Any]()
        running: dict[int, Generator[None, None, Any]] = {}
        turns_left = Counter(each for each, due in self._agenda if due is None)
        for each, due in self._agenda:
            if due is not None:
                post.expect(each, due)
                continue
            if each not in running:
                batch = MicroBatch(each, self._count, shared, post)
                running[each] = function({**inputs, SEED: inputs[SEED] + each}, batch)
                if each:  # only the first has work to do in the opening, and a turn for it
                    next(running[each])
            next(running[each])
            turns_left[each] -= 1
            if not turns_left[each] and each < self._count - 1:
                _finish(running.pop(each))
        outputs = _finish(running.pop(self._count - 1))
        post.close()
        return outputs

    def _runs(self, node: fx.Node, micro_batch: int) -> bool:
        turn = {When.FIRST: 0, When.EVERY: micro_batch, When.LAST: self._count - 1}
        return micro_batch == turn[when_of(node)]


class _Post:
    def __init__(self, across: Transport, device: torch.device) -> None:
        self._across, self._device = across, device
        self._expected: dict[tuple[int, str], tuple[Task, Tensor]] = {}
        self._under_way: list[Task] = []

    def expect(self, micro_batch: int, receives: list[fx.Node]) -> None:
        for node in receives:
            shape, dtype = type_of(node)
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            task = self._across.recv(tensor, _arrival(node).stage, _TAG, sync=False)
            self._expected[micro_batch, node.name] = task, tensor

    def collect(self, micro_batch: int, key: str) -> Tensor:
        task, tensor = self._expected.pop((micro_batch, key))
        task.wait()
        return tensor

    def send(self, tensor: Tensor, stage: int) -> None:
        while self._under_way and self._under_way[0].is_completed():  # each holds its tensor
            self._under_way.pop(0).wait()
        self._under_way.append(self._across.send(tensor, stage, _TAG, sync=False))

    def close(self) -> None:
        for task in self._under_way:
            task.wait()


def _arrival(node: fx.Node) -> Arrival:
    return node.meta["arrival"]  # type: ignore[no-any-return]


def _finish(closing: Generator[None, None, Any]) -> Any:
    try:
        next(closing)
    except StopIteration as end:
        return end.value
    raise AssertionError("A stage's program has more pauses than the schedule has turns.")
