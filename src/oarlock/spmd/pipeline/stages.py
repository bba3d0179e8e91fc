"""Stage splitting gives each stage of a pipeline its part of a program, with sends and receives.

A stage's program consists of sections with pauses between them: an opening, the forward of each of
its chunks, their backward in reverse order, and a closing. A zero-bubble schedule splits each
backward in two, and leaves the weights' gradients to the second section. A value goes straight
from the stage that makes it to each stage that reads it, so skip connections, tied weights and
results need nothing special.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from oarlock.graph.analysis.layers import Layers, forward_calls, parameters_read
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import (
    Arrival,
    NodeMeta,
    Outputs,
    Program,
    RunsOn,
    ValueType,
    is_item,
    meta_of,
    nodes_in,
    origin_of,
    runs_on,
    type_of,
    update_meta,
)
from oarlock.graph.rewriter import GraphRewriter
from oarlock.spmd.passes.recompute import weights_in
from oarlock.spmd.pipeline.schedules import Phase
from oarlock.spmd.placement import REPLICATED, Placements
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.sharding import ProgramSharding
from oarlock.spmd.use_def import UseDefGraph

OPENING = -1
_NEVER = 2**62


@dataclass(frozen=True)
class Chunks:
    """Chunks are consecutive parts of forward, maybe empty. Chunk `c` is on stage `c % stages`."""

    stages: int
    first_spans: list[int]
    splits_backward: bool = False

    @staticmethod
    def of(
        program: Program,
        layers: Layers,
        stages: int,
        owners: Mapping[str, int],
        annotated_stage: Callable[[fx.Node], int | None] = lambda _: None,
        splits_backward: bool = False,
    ) -> "Chunks":
        """A chunk begins where forward first reads another stage's weight, or moves to it."""
        spans, unread, begun = [0], dict(owners), set()
        for node in forward_calls(program):
            wanted = [unread.pop(key) for key in parameters_read(node) if key in unread]
            span, layer = meta_of(node).span, layers.index_of(node)
            if wanted and layer not in begun:
                span = max(layers.first_spans[layer], spans[-1])
            begun.update([layer] * bool(wanted))
            if (stage := wanted[0] if wanted else annotated_stage(node)) is not None:
                spans += [span] * ((stage - len(spans) + 1) % stages)
        return Chunks(stages, spans + [_NEVER] * (-len(spans) % stages), splits_backward)

    @property
    def closing(self) -> int:
        return 3 * len(self.first_spans)

    def index_of(self, node: fx.Node) -> int:
        return bisect.bisect(self.first_spans, meta_of(node).span) - 1

    def section_of(self, chunk: int, phase: Phase) -> int:
        """Sections are numbered in the order in which a micro-batch meets them."""
        return self.closing - 2 * chunk - 3 + phase if phase else chunk

    def stage_of(self, section: int) -> int:
        return min(section, (self.closing - 1 - section) // 2) % self.stages

    def work_of(self, stage: int, trains: bool) -> list[tuple[int, Phase]]:
        """List the chunk and the phase of each section between a stage's opening and closing."""
        own = range(stage, len(self.first_spans), self.stages)
        backward = (Phase.BACKWARD, Phase.WEIGHTS)[: trains * (1 + self.splits_backward)]
        return [(x, Phase.FORWARD) for x in own] + [(x, y) for x in own[::-1] for y in backward]


def weight_gradient_calls(program: Program, part_of: Callable[[fx.Node], object]) -> set[fx.Node]:
    """Return the calls of backward that lead only to gradients of weights, within their own part.

    Nothing waits for them before the step ends, so they can be put off.
    """
    results, _, updates = program.outputs
    returned, found = {*results, *updates.values()}, set[fx.Node]()
    for node in reversed(program.graph.nodes):
        if node.op == "call_function" and meta_of(node).backward and node not in returned:
            own, users = part_of(origin_of(node)[0]), (x for x in node.users if x.op != "output")
            if all(x in found and part_of(origin_of(x)[0]) == own for x in users):
                found.add(node)
    return {node for node in found if not is_item(node)}


def free_nodes(program: Program, owned: Collection[str]) -> set[fx.Node]:
    """Return what any stage can compute for itself: masks and the like, and views of weights."""
    free = {node for key, node in program.inputs.items() if key not in owned}
    for node in program.graph.nodes:
        if node.op == "call_function" and free.issuperset(node.all_input_nodes):
            free.add(node)
    return free | {node for node in weights_in(program) if node.op != "placeholder"}


def stage_of_program(
    use_def: UseDefGraph,
    sharding: ProgramSharding,
    chunks: Chunks,
    owners: Mapping[str, int],
    stage: int,
) -> tuple[UseDefGraph, ProgramSharding]:
    """Return one stage's program, and its sharding.

    `owners` has the stage of each parameter. Every stage holds the inputs that are not in it.
    """
    return _StageSplitter(
        use_def.program, sharding, _Routing(use_def.program, chunks, owners), stage
    ).run()


class _Routing:
    """The routing says where each node runs and which values are sent. All ranks have the same."""

    def __init__(self, program: Program, chunks: Chunks, owners: Mapping[str, int]) -> None:
        self.chunks, self.free = chunks, free_nodes(program, owners)
        self.order = {node: index for index, node in enumerate(program.graph.nodes)}
        #: This holds the section and the stage of each node that is not free.
        self.locations = {program.inputs[key]: (OPENING, stage) for key, stage in owners.items()}
        sections, latest = dict[fx.Node, int](), 0
        for node in (each for each in program.calls() if each not in self.free):
            own = chunks.section_of(chunks.index_of(node), Phase(meta_of(node).backward))
            sections[node] = latest = max(latest, own)
        put_off = weight_gradient_calls(program, sections.get) if chunks.splits_backward else ()
        for node in program.graph.nodes:
            if (call := origin_of(node)[0]) in sections:
                section = sections[call] + (call in put_off)
                self.locations[node] = section, chunks.stage_of(section)
        #: For a value and another stage, this holds the first section there that reads the value.
        self.transfers: dict[tuple[fx.Node, int], int] = {}
        self._seen: set[tuple[fx.Node, int]] = set()
        for node, (section, stage) in self.locations.items():
            self._read(node.all_input_nodes, section, stage)
        for stage in range(chunks.stages):
            results, *tables = self.outputs_of(program, stage)
            self._read(
                [*results, *(x for each in tables for x in each.values())], chunks.closing, stage
            )

    def outputs_of(self, program: Program, stage: int) -> Outputs:
        """Return a stage's outputs: its own gradients, and all the results and buffers."""
        results, *tables = program.outputs
        own = (
            {key: node for key, node in each.items() if self.has(program.inputs[key], stage)}
            for each in tables
        )
        return Outputs(results, *own)

    def has(self, node: fx.Node, stage: int) -> bool:
        return node in self.free or self.locations[node][1] == stage

    def when_sent(self, value: fx.Node, stage: int) -> RunsOn:
        if value.op == "placeholder":
            return RunsOn.FIRST
        return (
            RunsOn.LAST if self.transfers[value, stage] == self.chunks.closing else runs_on(value)
        )

    def _read(self, values: Sequence[fx.Node], section: int, stage: int) -> None:
        frontier = list(values)
        while frontier:
            if (key := (value := frontier.pop(), stage)) not in self._seen:
                self._seen.add(key)
                if value in self.free:
                    frontier += value.all_input_nodes
                elif not self.has(value, stage):
                    self.transfers[key] = section


class _StageSplitter(GraphRewriter):
    def __init__(
        self, source: Program, sharding: ProgramSharding, routing: _Routing, stage: int
    ) -> None:
        super().__init__(source)
        self._sharding, self._routing, self._stage = sharding, routing, stage
        #: For each axis, this holds the strategy of each new node, by name.
        self._axes: list[dict[str, OperatorStrategy]] = [{} for _ in sharding.axes]
        self._is_backward = False

    def run(self) -> tuple[UseDefGraph, ProgramSharding]:
        source, routing, stage = self.source, self._routing, self._stage
        for node in source.inputs.values():
            if routing.has(node, stage):
                self._inherit_strategy(node, self.copy_input(node))
        work, sends = defaultdict(list), defaultdict(list)
        for node in source.calls():
            if node not in routing.free and routing.has(node, stage):
                work[routing.locations[node][0]].append(node)
            elif meta_of(node).is_working_copy and routing.has(node.all_input_nodes[0], stage):
                work[OPENING].append(node)  # From there its all-gather can start early.
        for value, target in sorted(routing.transfers, key=lambda each: routing.order[each[0]]):
            if routing.has(value, stage):
                sends[routing.locations[value][0]].append((value, target))
        own = routing.chunks.work_of(stage, trains=bool(source.outputs.gradients))
        for section in (OPENING, *itertools.starmap(routing.chunks.section_of, own)):
            self._is_backward = section >= len(routing.chunks.first_spans)
            for node in work[section]:
                for operand in node.all_input_nodes:
                    self._obtain(operand)
                self._copy(node)
            for value, target in sends[section]:
                self._send(value, target)
            self._add(pipeline_ops.pause, {}, None, RunsOn.EVERY)
        outputs = routing.outputs_of(source, stage)
        for node in nodes_in(tuple(outputs)):
            self._obtain(node)
        return UseDefGraph(self.finish(outputs)), replace(self._sharding, axes=self._axes)

    def _obtain(self, value: fx.Node) -> fx.Node:
        """Return this stage's node for a value. One that is free or is sent here is added now."""
        pending = [value]
        while pending:
            call, _ = result = origin_of(pending[-1])
            if result in self.copies:
                pending.pop()
            elif not self._routing.has(call, self._stage):
                self._receive(pending[-1])
            elif missing := [x for x in call.all_input_nodes if origin_of(x) not in self.copies]:
                pending += reversed(missing)
            else:
                self._copy(call)
        return self.copy_of(value)

    def _copy(self, node: fx.Node) -> None:
        meta = meta_of(node)
        # The cast of a weight that another stage has sent is an ordinary value here.
        is_own = meta.is_working_copy and self._routing.has(node.all_input_nodes[0], self._stage)
        meta = meta._replace(backward=self._is_backward, is_working_copy=is_own)
        self._inherit_strategy(node, self.copy_call(node, meta))

    def _inherit_strategy(self, node: fx.Node, copy: fx.Node) -> None:
        for ours, theirs in zip(self._axes, self._sharding.axes, strict=True):
            ours[copy.name] = theirs[node.name]

    def _send(self, value: fx.Node, target: int) -> None:
        arguments = {"tensor": self._obtain(value), "stage": target}
        when, placements = self._routing.when_sent(value, target), self._placements(value)
        self._add(pipeline_ops.send, arguments, None, when, operand=placements)

    def _receive(self, value: fx.Node) -> None:
        section, sender = self._routing.locations[value]
        when, placements = self._routing.when_sent(value, self._stage), self._placements(value)
        node = self._add(
            pipeline_ops.recv, {"stage": sender}, type_of(value), when, result=placements
        )
        update_meta(node, arrival=Arrival(section, sender, self._routing.order[value]))
        self.copies[origin_of(value)] = node

    def _add(
        self,
        target: Any,
        arguments: dict[str, Any],
        type: ValueType,
        when: RunsOn,
        operand: Placements | None = None,
        result: Placements | None = None,
    ) -> fx.Node:
        """Add one of the pipeline's own operators. None of them changes a value's placements."""
        meta = NodeMeta(backward=self._is_backward, runs_on=when)
        node = self.program.add(target, arguments, type, meta)
        for axis, strategies in enumerate(self._axes):
            inputs = (operand[axis],) if operand else ()
            strategies[node.name] = OperatorStrategy(
                inputs, (result[axis] if result else REPLICATED,)
            )
        return node

    def _placements(self, value: fx.Node) -> Placements:
        return self._sharding.of_value(origin_of(value))
