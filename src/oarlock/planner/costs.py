"""The cost model's seconds: for operators, collectives, updates and a whole step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.cluster.cluster import Cluster
from oarlock.planner.problem import Problem
from oarlock.program import ops
from oarlock.program.program import Program, name_of, type_of
from oarlock.spmd import collectives
from oarlock.spmd.placement import Placements, largest_share
from oarlock.spmd.rules.rule import Op, aten
from oarlock.spmd.sharding import Sharding

_PRODUCTS = aten("mm bmm addmm baddbmm")
CONVOLUTIONS = aten("convolution convolution_backward")
#: Passes over their tensors that these are worth on a CPU, where others take one.
_CPU_PASSES: dict[Any, float] = {
    **dict.fromkeys(aten("tanh exp log sin cos sigmoid erf silu silu_backward"), 2),
    **dict.fromkeys(aten("gelu gelu_backward _softmax _safe_softmax _log_softmax"), 3),
    ops.dropout_mask: 6,
}
#: The Python around a collective, and around each of its tensors, in units of an operator's.
_COLLECTIVE_OVERHEADS, _TENSOR_OVERHEADS = 15, 8
#: What one rank sends, as a share of the whole tensor, before the factor of (n - 1) / n.
_TRIPS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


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


@dataclass(frozen=True)
class CostModel:
    cluster: Cluster
    problem: Problem

    @property
    def bucket_bytes(self) -> int:
        """A few times what could be copied in the time that a collective takes to start."""
        device = self.cluster.device
        start = self.cluster.link.latency + _COLLECTIVE_OVERHEADS * device.overhead
        return int(min(max(4 * start * device.bandwidth / 2, 2**20), 2**25))

    def share(self, placements: Placements) -> float:
        return math.prod(map(largest_share, placements, self.problem.mesh))

    def operator(self, op: Op, slots: Sequence[Placements]) -> float:
        device = self.cluster.device
        if getattr(op.target, "is_view", False):
            return device.overhead
        computing, moving = self._computing(op, slots), self._touched(op, slots) / device.bandwidth
        if device.kind == "cpu":  # a core that waits for memory does not compute meanwhile
            return device.overhead + computing + _CPU_PASSES.get(op.target, 1) * moving
        return max(device.overhead, computing, moving)

    def _computing(self, op: Op, slots: Sequence[Placements]) -> float:
        if not (work := flops(op)):
            return 0
        for axis, ranks in enumerate(self.problem.mesh):
            work *= min(largest_share(each[axis], ranks) for each in slots)
        device, is_half = self.cluster.device, op.type(op.names[-1]).dtype.itemsize == 2
        return work / (device.half_flops if is_half else device.flops)

    def _touched(self, op: Op, slots: Sequence[Placements]) -> float:
        """The bytes that it reads and writes. Of a table, that is only the rows in use."""
        pairs = zip(op.types, slots, strict=True)
        sizes = [type.nbytes * self.share(each) if type else 0 for type, each in pairs]
        if op.target is torch.ops.aten.embedding.default:
            return 2 * sizes[op.index(0)]
        return 3 * sizes[op.index("rows")] if op.target is ops.add_rows else sum(sizes)

    def copy(self, nbytes: float) -> float:
        return 2 * nbytes / self.cluster.device.bandwidth

    def collective(
        self, name: str, axis: int, nbytes: float, starts: float = 1, tensors: int = 1
    ) -> float:
        """`starts` is below one for a tensor that shares its collective with others."""
        device, link, ranks = self.cluster.device, self.cluster.link, self.problem.mesh[axis]
        start = link.latency * math.log(ranks, max(self.cluster.ranks, 2))
        python = (starts * _COLLECTIVE_OVERHEADS + tensors * _TENSOR_OVERHEADS) * device.overhead
        sent = _TRIPS[name] * nbytes * (ranks - 1) / ranks
        return starts * start + python + sent / link.bandwidth

    def update(self, key: str, nbytes: int, stored: Placements, updated: Placements) -> float:
        """The optimizer's step for one parameter, and bringing the result to where it is stored."""
        traits = self.problem.optimizer
        passes = (3 + 2 * traits.state[key]) * (1 if traits.is_fused else 2)
        seconds = passes * nbytes * self.share(updated) / self.cluster.device.bandwidth
        for axis, pair in enumerate(zip(stored, updated, strict=True)):
            if pair[0] != pair[1]:
                whole = nbytes * max(self.share(stored), self.share(updated))
                seconds += self.collective(
                    "all_gather", axis, whole, min(whole / self.bucket_bytes, 1)
                )
        return seconds

    def step(self, sharding: Sharding, local: Program) -> float:
        """Communication counts in full, even where it overlaps."""
        flow, seconds = self.problem.flow, 0.0
        for node in local.calls():
            if origin := node.meta.get("origin"):
                seconds += self.operator(flow.ops[origin], sharding.of_slots(origin))
            elif "axis" in node.meta:
                tensors = len(node.kwargs["tensors"])  # type: ignore[arg-type]
                seconds += self.collective(
                    name_of(node.target), node.meta["axis"], node.meta["nbytes"], 1, tensors
                )
                seconds += self.copy(node.meta["copied"])
            elif node.target is collectives.take:
                seconds += 3 * self.cluster.device.overhead + self.copy(type_of(node).nbytes)
        for key in flow.program.outputs.gradients:
            node = flow.program.inputs[key]
            seconds += self.update(key, type_of(node).nbytes, *sharding.residence(node))
        return seconds
