"""Writes one rank's program: the same operators on its shards, with collectives between them."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import (
    InputRole,
    NodeMeta,
    Outputs,
    Program,
    RunsOn,
    TensorType,
    is_random,
    meta_of,
    result_types,
    role_of,
    runs_on,
    type_of,
)
from oarlock.spmd import collectives
from oarlock.spmd.graph_resharder import GraphResharder, Need, is_weight
from oarlock.spmd.placement import REPLICATED, MeshCoordinate, Placements, moves_between
from oarlock.spmd.rules.rule import LocalCall
from oarlock.spmd.sharding import ProgramSharding
from oarlock.spmd.use_def import UseDefGraph

aten = torch.ops.aten

#: The input from which a step's random values follow. It is the same on all ranks.
SEED = "seed"


def partition(
    use_def: UseDefGraph,
    sharding: ProgramSharding,
    coordinate: MeshCoordinate,
    device: torch.device,
) -> Program:
    return _Partitioner(use_def, sharding, coordinate, device).run()


class _Partitioner:
    def __init__(
        self,
        use_def: UseDefGraph,
        sharding: ProgramSharding,
        coordinate: MeshCoordinate,
        device: torch.device,
    ) -> None:
        self._use_def = use_def
        self._sharding = sharding
        self._coordinate = coordinate
        self._device = device
        self._program = Program()
        self._values = GraphResharder(self._program, sharding, coordinate, device)
        self._needs = {
            node: [
                Need(value, placements) if value else None
                for value, placements in zip(values, sharding.of_slots(node), strict=False)
            ]
            for node, values in use_def.reads.items()
        }
        #: The weights that must be gathered, in the order of their use, for each pass.
        self._gathers: dict[tuple[int, bool], deque[Need]] = defaultdict(deque)
        self._pass = 0, False
        #: Gradients that are ready, and wait for others to be reduced with.
        self._open_bucket: list[Need] = []
        self._open_bytes = 0
        #: The operators that will add some of those to the earlier micro-batches'.
        self._put_off: dict[fx.Node, None] = {}

    def run(self) -> Program:
        use_def, values = self._use_def, self._values
        for node in use_def.inputs:
            stored = self._sharding.of_value((node, 0))
            type = self._local_type(type_of(node), stored)
            values.has(
                (node, 0),
                stored,
                self._program.add_input(meta_of(node).key, role_of(node), type),
            )
        if any(is_random(node) for node in use_def.ops):
            self._program.add_input(SEED, InputRole.RUNTIME, None)
        passes, pauses = {}, 0
        for node in use_def.ops:
            passes[node] = pauses, meta_of(node).backward
            pauses += node.target is pipeline_ops.pause
            gathers = (each for each in self._needs[node] if each and self._is_gather(each))
            self._gathers[passes[node]].extend(gathers)
        results = [
            Need(each, (REPLICATED,) * len(self._coordinate.mesh)) for each in use_def.results
        ]
        for node in use_def.ops:
            if passes[node] != self._pass:
                self._pass, values.backward = passes[node], meta_of(node).backward
                values.forget_gathered()
            needs: Any = self._needs[node]
            if node.target is pipeline_ops.pause or any(x.value[0] in self._put_off for x in needs):
                self._close_bucket()
            if node.target is pipeline_ops.accumulate and needs[0] not in values:
                self._put_off[node] = None
                self._add_to_bucket(needs[0])
            else:
                self._emit(node)
                self._collect_gradients(node)
            if self._open_bytes >= self._sharding.bucket_bytes:
                self._close_bucket()
        if self._put_off:
            self._close_bucket()
        return self._finish(results)

    def _emit(self, node: fx.Node) -> None:
        op, rule, slots = (
            self._use_def.ops[node],
            self._use_def.rules[node],
            self._sharding.of_slots(node),
        )
        needs: Any = self._needs[node]
        operands = iter(self._values.fetch([*needs, *self._gathers_with(needs)]))
        arguments = dict(fx.map_arg(node.kwargs, lambda _: next(operands)))
        local = LocalCall(op, self._coordinate, slots, arguments)
        target, arguments = rule.localize(local) if rule else local.call()
        outputs = slots[len(needs) :]
        types = [
            t and self._local_type(t, x) for t, x in zip(result_types(node), outputs, strict=True)
        ]
        meta = meta_of(node)._replace(origin=node, annotation=None)
        if meta.draw is not None:
            self._reseed(meta.draw, outputs[0])
        is_single = isinstance(meta_of(node).type, TensorType)
        made = self._program.add(target, arguments, types[0] if is_single else types, meta)
        for index, placements in enumerate(outputs):
            if (node, index) in self._use_def.uses or (node, index) in self._use_def.results:
                self._values.has(
                    (node, index),
                    placements,
                    made if is_single else self._program.item(made, index),
                )

    def _is_gather(self, need: Need) -> bool:
        if not is_weight(need.value):
            return False
        return any(
            each.collective
            for each in moves_between(self._sharding.of_value(need.value), need.placements)
        )

    def _gathers_with(self, needs: list[Need]) -> list[Need]:
        """If a weight must be gathered now, the next few that fit in its bucket come along."""
        if not any(each not in self._values and self._is_gather(each) for each in needs):
            return []
        queue, room, bucket = self._gathers[self._pass], self._sharding.bucket_bytes, []
        while queue and (
            queue[0] in self._values or self._values.nbytes(queue[0]) <= room or queue[0] in needs
        ):
            if (need := queue.popleft()) not in self._values:
                room -= self._values.nbytes(need)
                bucket.append(need)
        return bucket

    def _collect_gradients(self, node: fx.Node) -> None:
        for index in range(len(result_types(node))):
            for user, slot in self._use_def.uses.get((node, index), ()):
                if (
                    user.op == "placeholder"
                    and (need := self._needs[user][slot])
                    and need not in self._values
                ):
                    self._add_to_bucket(need)

    def _add_to_bucket(self, need: Need) -> None:
        self._open_bucket.append(need)
        as_made = Need(need.value, self._sharding.of_value(need.value))
        self._open_bytes += self._values.nbytes(as_made)

    def _close_bucket(self) -> None:
        self._values.fetch(self._open_bucket)
        put_off, self._put_off, self._open_bucket, self._open_bytes = self._put_off, {}, [], 0
        for node in put_off:
            self._emit(node)
            self._collect_gradients(node)

    def _finish(self, results: list[Need]) -> Program:
        gradients, updates = (
            {meta_of(n).key: need for n in self._use_def.inputs if (need := self._needs[n][slot])}
            for slot in range(2)
        )
        fetched = iter(self._values.fetch([*results, *gradients.values(), *updates.values()]))
        owner, taken = memory.owners(self._program), set(self._program.inputs.values())

        def next_one() -> fx.Node:
            """In memory of its own, for the executor keeps it, or scales it in place."""
            if owner[node := next(fetched)] not in taken:
                taken.add(owner[node])
                return node
            copy = {"self": node, "memory_format": torch.contiguous_format}
            when = RunsOn.LAST if runs_on(node) is RunsOn.LAST else RunsOn.EVERY
            meta = NodeMeta(backward=self._values.backward, runs_on=when)
            return self._program.add(aten.clone.default, copy, type_of(node), meta)

        returned = [next_one() for _ in results]
        tables = ({key: next_one() for key in table} for table in (gradients, updates))
        self._program.finish(Outputs(returned, *tables))
        self._program.device_type = self._device.type
        return self._program

    def _reseed(self, draw: int, placements: Placements) -> None:
        salt = collectives.salt_of(draw, self._coordinate, placements)
        arguments = {"seed": self._program.inputs[SEED], "salt": salt, "device": self._device}
        self._program.add(
            collectives.reseed, arguments, None, NodeMeta(backward=self._values.backward)
        )

    def _local_type(self, type: TensorType, placements: Placements) -> TensorType:
        return TensorType(self._coordinate.shape(type.shape, placements), type.dtype)
