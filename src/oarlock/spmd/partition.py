"""The partitioner turns the program of a whole step into the program of one rank.

That program has the same operators, applied to the rank's shards. Wherever an operator needs a
value in other placements than it has, the resharder inserts collectives before the operator.

ZeRO has no code of its own here. A parameter that is stored sharded and read whole is all-gathered
like any other value, and a partial gradient that is wanted sharded is reduce-scattered.
"""

import math
from typing import Any

import torch
from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.codegen import split_arguments
from oarlock.graph.kernels import philox, pipeline_ops
from oarlock.graph.program import (
    InputRole,
    NodeMeta,
    Outputs,
    Program,
    RunsOn,
    is_random,
    meta_of,
    origin_of,
    result_types,
    runs_on,
    type_of,
)
from oarlock.graph.rewriter import GraphRewriter
from oarlock.graph.sizes import Size
from oarlock.spmd.graph_resharder import GraphResharder, Need
from oarlock.spmd.passes.bucketing import GatherQueue, PendingGradients
from oarlock.spmd.placement import REPLICATED, MeshCoordinate, Placements
from oarlock.spmd.sharding import ProgramSharding
from oarlock.spmd.use_def import UseDefGraph

aten = torch.ops.aten

#: A step's random values follow from this input, which is the same on all ranks.
SEED = "seed"


def partition(
    use_def: UseDefGraph,
    sharding: ProgramSharding,
    coordinate: MeshCoordinate,
    device: torch.device,
) -> Program:
    """Return the program of the rank at `coordinate`."""
    return _Partitioner(use_def, sharding, coordinate, device).run()


class _Partitioner(GraphRewriter):
    def __init__(
        self,
        use_def: UseDefGraph,
        sharding: ProgramSharding,
        coordinate: MeshCoordinate,
        device: torch.device,
    ) -> None:
        super().__init__(use_def.program)
        self.program.device_type = device.type
        self._use_def, self._sharding = use_def, sharding
        self._coordinate, self._device = coordinate, device
        self._resharder = GraphResharder(self.program, sharding, coordinate, device)
        targets = (each.target for each in use_def.ops)
        self._resharder.is_micro_batched = any(each in pipeline_ops.STATEFUL for each in targets)
        #: Each operator needs its operands, and each input its gradient and its new value.
        self._needs: dict[fx.Node, list[Any]] = {
            node: [
                value and Need(value, placements)
                for value, placements in zip(values, sharding.of_slots(node), strict=False)
            ]
            for node, values in use_def.reads.items()
        }
        self._gathers = GatherQueue(self._resharder, sharding)
        self._gradients = PendingGradients(self._resharder, sharding)
        #: These calls of `accumulate` wait for the gradients in the bucket to be reduced.
        self._postponed: dict[fx.Node, None] = {}

    def run(self) -> Program:
        for node in self._use_def.inputs:
            stored = self._sharding.of_value((node, 0))
            copy = self.copy_input(node, self._coordinate.local_type(type_of(node), stored))
            self._resharder.record((node, 0), stored, copy)
        if any(map(is_random, self._use_def.ops)):
            self.program.add_input(SEED, InputRole.RUNTIME, None)
        for nodes in _passes_in(self._use_def):
            self._resharder.begin_pass(meta_of(nodes[0]).backward)
            self._gathers.begin_pass(need for node in nodes for need in self._needs[node])
            for node in nodes:
                self._visit(node)
        if self._postponed:
            self._flush_gradients()
        return self._finish()

    def _visit(self, node: fx.Node) -> None:
        needs = self._needs[node]
        if node.target is pipeline_ops.pause or any(x.value[0] in self._postponed for x in needs):
            self._flush_gradients()
        if node.target is pipeline_ops.accumulate and needs[0] not in self._resharder:
            self._postponed[node] = None
            self._gradients.add(needs[0])
        else:
            self._emit(node)
        if self._gradients.is_full():
            self._flush_gradients()

    def _emit(self, node: fx.Node) -> None:
        needs, slots, meta = self._needs[node], self._sharding.of_slots(node), meta_of(node)
        operands = self._resharder.fetch([*needs, *self._gathers.bucket_with(needs)])
        outputs = slots[len(needs) :]
        target, arguments, type = self._use_def.localize(
            node, self._coordinate, slots, operands, self._resharder.groups
        )
        if is_random(node):
            target, arguments = self._keyed(target, arguments, meta, outputs[0])
        meta = meta._replace(origin=node, annotation=None)
        self.replace_call(node, target, arguments, type, meta)
        for index in range(len(result_types(node))):
            if copy := self.copies.get((node, index)):
                self._resharder.record((node, index), outputs[index], copy)
            for user, slot in self._use_def.uses.get((node, index), ()):
                if user.op == "placeholder" and self._needs[user][slot] not in self._resharder:
                    self._gradients.add(self._needs[user][slot])

    def _flush_gradients(self) -> None:
        self._gradients.flush()
        postponed, self._postponed = self._postponed, {}
        for node in postponed:
            self._emit(node)

    def _keyed(
        self, target: Any, arguments: dict[str, Any], meta: NodeMeta, placements: Placements
    ) -> tuple[Any, dict[str, Any]]:
        """Return a random call with its key, on which alone its values then depend."""
        seed = self.program.inputs[SEED]
        if target in philox.BY_ELEMENT:
            return target, arguments | {"seed": seed, "draw": meta.draw}
        part = self._coordinate.part(placements)
        if self._resharder.is_micro_batched and meta.runs_on is RunsOn.EVERY:
            part += Size.opaque(pipeline_ops.INDEX, 0) * math.prod(self._coordinate.mesh)
        args, kwargs = split_arguments(target, arguments)
        call = {"name": str(target), "args": args, "key": [seed, meta.draw, part]}
        return philox.call_seeded, {**call, "on": self._device, **kwargs}

    def _finish(self) -> Program:
        """Every rank returns the results whole, and gradients where the optimizer wants them."""
        whole = (REPLICATED,) * len(self._coordinate.mesh)
        gradients, updates = (
            {meta_of(x).key: need for x in self._use_def.inputs if (need := self._needs[x][slot])}
            for slot in range(2)
        )
        results = [Need(origin_of(each), whole) for each in self.source.outputs.results]
        fetched = iter(self._resharder.fetch([*results, *gradients.values(), *updates.values()]))
        owner, taken = memory.owners(self.program), set(self.program.inputs.values())

        def in_own_memory(node: fx.Node) -> fx.Node:
            """The runner keeps an output, or scales it in place."""
            if owner[node] not in taken:
                taken.add(owner[node])
                return node
            when = RunsOn.LAST if runs_on(node) is RunsOn.LAST else RunsOn.EVERY
            meta = NodeMeta(backward=self._resharder.backward, runs_on=when)
            arguments = {"self": node, "memory_format": torch.contiguous_format}
            return self.program.add(aten.clone.default, arguments, type_of(node), meta)

        return self.finish(
            Outputs(results, gradients, updates), lambda _: in_own_memory(next(fetched))
        )


def _passes_in(use_def: UseDefGraph) -> list[list[fx.Node]]:
    """Split the operators where forward turns into backward, and after each pipeline's pause."""
    passes: list[list[fx.Node]] = []
    previous = None
    for node in use_def.ops:
        if (
            previous is None
            or previous.target is pipeline_ops.pause
            or meta_of(previous).backward != meta_of(node).backward
        ):
            passes.append([])
        passes[-1].append(previous := node)
    return passes
