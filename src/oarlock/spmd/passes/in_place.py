"""These passes let a call write its result over an operand that nothing needs afterwards.

That saves an allocation, and the memory that is written is still in the cache.
"""

from typing import Any

import torch
from torch import fx

from oarlock.graph._torch import OpOverload
from oarlock.graph.analysis import memory
from oarlock.graph.codegen import BINDINGS_WITH_OUT
from oarlock.graph.kernels import ops, pipeline_ops
from oarlock.graph.kernels.cotangent import cotangent
from oarlock.graph.program import (
    Program,
    RunsOn,
    meta_of,
    operands,
    origin_of,
    runs_on,
    type_of,
    update_meta,
)
from oarlock.spmd import collectives
from oarlock.spmd.passes.gradient_buffers import WITH_OUT

aten = torch.ops.aten

#: Each operator maps to its overload that writes into an argument, and to that argument's name.
_OVERWRITING: dict[Any, tuple[Any, str]] = {
    **{each: (each, "out") for each in BINDINGS_WITH_OUT},
    **{
        each.default: (each.grad_input, "grad_input")
        for name in ("threshold", "gelu", "silu", "tanh", "sigmoid")
        for each in [getattr(aten, f"{name}_backward")]
    },
    **{each.default: (each.out, "out") for each in (aten.gelu, aten.silu)},
    aten.relu.default: (aten.relu_.default, "self"),
    ops.cross_entropy_backward: (ops.cross_entropy_backward, "out"),
    ops.add_rows: (ops.add_rows, "out"),
}


def reduce_in_place(program: Program) -> None:
    """Have the all-reduce of a single tensor sum into that tensor, and not into a copy."""
    liveness = _Liveness(program)
    for node in program.calls():
        if node.target is collectives.all_reduce:
            first, *others = (each for name, each in operands(node) if name == "tensors")
            if not others and liveness.may_overwrite(first, node):
                node.update_kwarg("in_place", True)
                update_meta(node, overwrites=[first])


def overwrite_operands(program: Program) -> None:
    """Have each elementwise operator write over an operand of its result's type."""
    liveness = _Liveness(program)
    for node in program.calls():
        if node.target not in _OVERWRITING:
            continue
        if not isinstance(next(iter(node.kwargs.values())), fx.Node):
            continue
        alike = [each for _, each in operands(node) if type_of(each) == type_of(node)]
        # A result has its first operand's strides, on which later views rely.
        for index, donor in enumerate(alike if isinstance(node.target, OpOverload) else alike[:1]):
            if liveness.may_overwrite(donor, node, may_be_permuted=index == 0):
                node.target, name = _OVERWRITING[node.target]
                node.update_kwarg(name, donor)
                update_meta(node, overwrites=[donor])
                break


def accumulate_in_place(program: Program) -> None:
    """Have the first micro-batch's gradient become the running sum, if a matmul has made it."""
    if not (sums := program.graph.find_nodes(op="call_function", target=pipeline_ops.accumulate)):
        return
    liveness = _Liveness(program)
    for node in sums:
        term = node.all_input_nodes[0]
        maker, index = origin_of(liveness.owner[term])
        if (maker.target, index) in WITH_OUT and liveness.may_overwrite(term, node):
            node.update_kwarg("in_place", True)


class _Liveness:
    """This analysis knows which node is the last to need each block of memory."""

    def __init__(self, program: Program) -> None:
        self.owner = memory.owners(program)
        self._last_reader = memory.last_readers(program, self.owner)
        sends = program.graph.find_nodes(op="call_function", target=pipeline_ops.send)
        self._sent = {self.owner[each.all_input_nodes[0]] for each in sends}

    def may_overwrite(self, value: fx.Node, reader: fx.Node, may_be_permuted: bool = False) -> bool:
        """Tell whether a value fills a block of memory that nothing needs after this reader."""
        root = self.owner[value]
        # A message that is on its way may read it later, or the other micro-batches.
        if root.op == "placeholder" or root in self._sent or runs_on(root) is RunsOn.FIRST:
            return False
        if root.target is cotangent or self._last_reader[root] is not reader:
            return False
        if any(self.owner[each] is root and each is not value for each in reader.all_input_nodes):
            return False
        dense = (aten.reshape.default, aten.permute.default)[: 1 + may_be_permuted]
        while value is not root and (
            value.target in dense or meta_of(origin_of(value)[0]).overwrites
        ):
            value = memory.viewed(value)  # type: ignore[assignment]
        return value is root
