"""Runs a stage's program for each micro-batch, in the turns that the schedule gives them."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, fx

from oarlock.comm.task import CommTask
from oarlock.comm.transport import Transport
from oarlock.graph.codegen import SIZES
from oarlock.graph.kernels.pipeline_ops import COUNT, INDEX, MicroBatch
from oarlock.graph.program import Arrival, Program, RunsOn, meta_of, runs_on, type_of
from oarlock.graph.sizes import Sizes, evaluated
from oarlock.planner.plans import Plan
from oarlock.spmd.partition import SEED
from oarlock.spmd.pipeline.schedules import PipelineSchedule
from oarlock.spmd.pipeline.stages import OPENING, Chunks

#: Not 0, which the user's own messages have by default.
_TAG = 7007
#: A micro-batch, with the receives to post for it, or with None to run it on.
_Action = tuple[int, list[fx.Node] | None]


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
        self._across, self._device, self._chunks = across, device, chunks
        virtual_stages = len(chunks.first_spans) // chunks.stages
        self._schedule = functools.partial(
            PipelineSchedule, plan.pipeline.schedule, chunks.stages, virtual_stages, trains=trains
        )
        self._receives = defaultdict(list)
        for node in sorted((x for x in local.calls() if meta_of(x).arrival), key=_arrival):
            self._receives[_arrival(node)[:2]].append(node)
        #: By the number of micro-batches.
        self._actions: dict[int, list[_Action]] = {}

    def run(
        self, function: Callable[..., Generator[None, None, Any]], inputs: Mapping[str, Any]
    ) -> Any:
        sizes, shared = inputs[SIZES], dict[str, Any]()
        post, count = _Post(self._across, self._device, sizes), sizes[COUNT]
        if count not in self._actions:
            self._actions[count] = [*self._in_order(count)]
        running: dict[int, Generator[None, None, Any]] = {}
        turns_left = Counter(each for each, due in self._actions[count] if due is None)
        for each, due in self._actions[count]:
            if due is not None:
                post.expect(each, due)
                continue
            if each not in running:
                own = {SEED: inputs[SEED] + each, SIZES: {**sizes, INDEX: each}}
                running[each] = function({**inputs, **own}, MicroBatch(each, count, shared, post))
                if each:  # only the first has work to do in the opening, and a turn for it
                    next(running[each])
            next(running[each])
            turns_left[each] -= 1
            if not turns_left[each] and each < count - 1:
                _finish(running.pop(each))
        outputs = _finish(running.pop(count - 1))
        post.close()
        return outputs

    def _in_order(self, count: int) -> Iterator[_Action]:
        chunks, own_stage = self._chunks, self._across.rank
        sections = [(0, OPENING, stage) for stage in range(chunks.stages)] + [
            (each, chunks.section_of(chunk, is_backward), chunk % chunks.stages)
            for each, chunk, is_backward in self._schedule(count).in_one_order()
        ]
        for each, section, stage in sections:
            receivers = {RunsOn.FIRST: 0, RunsOn.EVERY: each, RunsOn.LAST: count - 1}
            due = [x for x in self._receives[section, stage] if receivers[runs_on(x)] == each]
            if stage == own_stage or due:
                yield each, None if stage == own_stage else due


class _Post:
    def __init__(self, across: Transport, device: torch.device, sizes: Sizes) -> None:
        self._across, self._device, self._sizes = across, device, sizes
        self._expected: dict[tuple[int, str], tuple[CommTask, Tensor]] = {}
        self._under_way: list[CommTask] = []

    def expect(self, micro_batch: int, receives: list[fx.Node]) -> None:
        for node in receives:
            shape, dtype = evaluated(type_of(node), {**self._sizes, INDEX: micro_batch})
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
    return cast(Arrival, meta_of(node).arrival)


def _finish(closing: Generator[None, None, Any]) -> Any:
    try:
        next(closing)
    except StopIteration as end:
        return end.value
    raise AssertionError("A stage's program has more pauses than the schedule has turns.")
