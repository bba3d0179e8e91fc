"""The cost model's seconds: for operators, collectives, updates and a whole step."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from oarlock.cluster.rates import KernelRates, LinkRates
from oarlock.graph.kernels import ops, pipeline_ops
from oarlock.graph.program import Program, meta_of, name_of, type_of
from oarlock.planner.cost.fusion import shares_in_memory
from oarlock.planner.cost.hardware import COLLECTIVE_OVERHEADS, Hardware
from oarlock.planner.lowering.problem import Problem
from oarlock.spmd import collectives
from oarlock.spmd.graph_resharder import is_weight
from oarlock.spmd.placement import Placements, largest_fraction
from oarlock.spmd.rules.rule import Op, aten
from oarlock.spmd.sharding import ProgramSharding

_PRODUCTS = aten("mm bmm addmm baddbmm")
CONVOLUTIONS = aten("convolution convolution_backward")
#: Passes over their tensors that these are worth on a CPU, where others take one.
_CPU_PASSES: dict[Any, float] = {
    **dict.fromkeys(aten("tanh exp log sin cos sigmoid erf silu silu_backward"), 2),
    **dict.fromkeys(aten("gelu gelu_backward _softmax _safe_softmax _log_softmax"), 3),
    ops.dropout_mask: 6,
}
#: From this size on, glibc maps every allocation anew.
_FRESH_BYTES = 2**25
_UNHIDDEN = 0.1


def flops(op: Op) -> float:
    if op.target in _PRODUCTS:
        return 2 * op.type().numel * op.shape(op.names[-1])[-2]
    if op.target in CONVOLUTIONS:
        output = "grad_output" if "grad_output" in op.names else 0
        positions = op.type("input" if op["transposed"] else output)
        passes = sum(op["output_mask"][:2]) if output else 1
        return 2 * passes * positions.numel * math.prod(op.shape("weight")[1:])
    if "query" in op.names and "key" in op.names:
        pairs = op.type("query").numel * op.shape("key")[-2] / (2 if op["is_causal"] else 1)
        return pairs * (10 if "out" in op.names else 4)
    return 0


def overlapped(computing: Any, talking: Any) -> Any:
    """Both at once, on an accelerator. Of the shorter, a share still shows."""
    return np.maximum(computing, talking) + _UNHIDDEN * np.minimum(computing, talking)


@dataclass(frozen=True)
class CostModel:
    hardware: Hardware
    problem: Problem

    @functools.cached_property
    def kernels(self) -> KernelRates:
        return self.hardware.kernels

    @property
    def bucket_bytes(self) -> int:
        """A few times what could be copied in the time that a collective takes to start."""
        latency = max(self._line(axis).latency for axis in range(len(self.problem.mesh)))
        start = latency + COLLECTIVE_OVERHEADS * self.kernels.overhead
        return int(min(max(4 * start * self.kernels.bandwidth / 2, 2**20), 2**25))

    def share(self, placements: Placements) -> float:
        return math.prod(map(largest_fraction, placements, self.problem.mesh))

    def operator(self, node: fx.Node, slots: Sequence[Placements]) -> float:
        """A roofline with a round corner: the times of arithmetic and of memory traffic add up."""
        op, kernels = self.problem.use_def.ops[node], self.kernels
        if getattr(op.target, "is_view", False):
            return kernels.overhead * kernels.is_cpu
        computing = self._computing(op, slots)
        moving = self._touched(node, slots) / kernels.bandwidth
        if kernels.is_cpu:
            passes = _CPU_PASSES.get(op.target, 1)
            return kernels.overhead + computing + passes * moving + self._faulting(op, slots)
        return moving and max(kernels.overhead, computing + moving)

    def _faulting(self, op: Op, slots: Sequence[Placements]) -> float:
        """A large result gets fresh pages, which the kernel clears first."""
        results = list(zip(op.types, slots, strict=True))[len(op.names) :]
        sizes = (type.nbytes * self.share(each) for type, each in results if type)
        return self.copy(sum(each for each in sizes if each >= _FRESH_BYTES))

    def _computing(self, op: Op, slots: Sequence[Placements]) -> float:
        if not (work := flops(op)):
            return 0
        for axis, ranks in enumerate(self.problem.mesh):
            work *= min(largest_fraction(each[axis], ranks) for each in slots)
        kernels, is_attention = self.kernels, "query" in op.names
        is_half = op.type("query" if is_attention else op.names[-1]).dtype.itemsize == 2
        rate = kernels.half_flops if is_half else kernels.flops
        return work / rate / (kernels.attention if is_attention else 1)

    def _touched(self, node: fx.Node, slots: Sequence[Placements]) -> float:
        """The bytes that it reads and writes. Of a table, that is only the rows in use."""
        op = self.problem.use_def.ops[node]
        pairs = zip(op.types, slots, strict=True)
        sizes = [type.nbytes * self.share(each) if type else 0 for type, each in pairs]
        if op.target is torch.ops.aten.embedding.default:
            return 2 * sizes[op.index(0)]
        if op.target is ops.add_rows:
            return 3 * sizes[op.index("rows")]
        if op.target is pipeline_ops.accumulate:
            return sizes[0] + 2 * sizes[1]
        return sum(map(math.prod, zip(sizes, self._fused.get(node, [1] * len(sizes)), strict=True)))

    @functools.cached_property
    def _fused(self) -> Mapping[fx.Node, Iterable[float]]:
        return (
            shares_in_memory(self.problem.use_def, lambda op: bool(flops(op)))
            if self.problem.fuses
            else {}
        )

    def copy(self, nbytes: float) -> float:
        return 2 * nbytes / self.kernels.bandwidth

    def collective(
        self, name: str, axis: int, nbytes: float, starts: float = 1, tensors: int = 1
    ) -> float:
        return float(
            self.hardware.collective(name, self.problem.mesh, axis, nbytes, starts, tensors)
        )

    def _line(self, axis: int) -> LinkRates:
        return self.hardware.line(self.problem.mesh, axis)

    def update(self, key: str, nbytes: int, stored: Placements, updated: Placements) -> float:
        """The optimizer's step for one parameter, and bringing the result to where it is stored."""
        traits = self.problem.optimizer
        passes = (3 + 2 * traits.state[key]) * (1 if traits.is_fused else 2)
        seconds = passes * nbytes * self.share(updated) / self.kernels.bandwidth
        for axis, pair in enumerate(zip(stored, updated, strict=True)):
            if pair[0] != pair[1]:
                whole = nbytes * max(self.share(stored), self.share(updated))
                seconds += self.collective(
                    "all_gather", axis, whole, min(whole / self.bucket_bytes, 1)
                )
        return seconds

    def call(self, node: fx.Node, sharding: ProgramSharding) -> float:
        """One of the calls of a rank's program."""
        if origin := meta_of(node).origin:
            return self.operator(origin, sharding.of_slots(origin))
        if resharding := meta_of(node).resharding:
            axis, values, nbytes, copied = resharding
            tensors = len(values)
            shown = 1 if self.moves_state(node) else 1 - self.kernels.hidden
            travelling = self.collective(name_of(node.target), axis, nbytes, 1, tensors)
            return shown * travelling + self.copy(copied)
        if node.target is collectives.take:
            return 3 * self.kernels.overhead + self.copy(type_of(node).nbytes)
        return 0

    def moves_state(self, node: fx.Node) -> bool:
        """Whether it is a collective on weights or gradients, for which nothing waits at once."""
        uses, resharding = self.problem.use_def.uses, meta_of(node).resharding
        return resharding is not None and any(
            is_weight(value)
            or (
                any(
                    x.node.op == "placeholder" or x.node.target is pipeline_ops.accumulate
                    for x in uses.get(value, ())
                )
                and meta_of(value[0]).backward
            )
            for value in resharding.values
        )

    def step(
        self, sharding: ProgramSharding, local: Program, overlaps: bool
    ) -> tuple[float, float]:
        """Its seconds, and those of them in which it computes. A CPU that talks does not."""
        use_def, computing, blocking, beside = self.problem.use_def, 0.0, 0.0, 0.0
        for node in local.calls():
            seconds = self.call(node, sharding)
            if not meta_of(node).resharding:
                computing += seconds
            elif overlaps and not self.kernels.is_cpu and self.moves_state(node):
                beside += seconds
            else:
                blocking += seconds
        updating = sum(
            self.update(key, type_of(node).nbytes, *sharding.parameter_sharding(node))
            for key, node in use_def.program.inputs.items()
            if key in use_def.program.outputs.gradients
        )
        return float(overlapped(computing + blocking, beside)) + updating, computing
