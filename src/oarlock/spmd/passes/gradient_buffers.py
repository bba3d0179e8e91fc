"""This pass has large gradients written into buffers that the runner keeps from step to step.

A CPU's allocator gives large blocks back to the kernel, and every step would otherwise pay page
faults to get them again.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.kernels.linear_loss import OF_WEIGHT, linear_cross_entropy
from oarlock.graph.program import (
    InputRole,
    Program,
    is_zeros,
    meta_of,
    origin_of,
    result_types,
    type_of,
    update_meta,
)

aten = torch.ops.aten

_SMALLEST_KEPT_BYTES = 2**20
#: These matmuls can write their result of this index into `out`.
WITH_OUT = ((aten.mm.default, 0), (linear_cross_entropy, OF_WEIGHT))


def keep_gradient_buffers(program: Program) -> None:
    """Add an input for each large gradient that can be computed into given memory."""
    owner = memory.owners(program)
    for key, gradient in program.outputs.gradients.items():
        (node, index), type = origin_of(owner[gradient]), type_of(owner[gradient])
        if (writer := _writer_for(node, index)) and type.nbytes >= _SMALLEST_KEPT_BYTES:
            with program.graph.inserting_before(next(iter(program.graph.nodes))):
                buffer = program.add_input(f"gradient of {key}", InputRole.RUNTIME, type)
            update_meta(buffer, is_kept_buffer=True)
            results = range(len(result_types(node)))
            update_meta(node, overwrites=[buffer if each == index else None for each in results])
            node.target, arguments, name = writer
            node.kwargs = {**arguments, name: buffer}


def _writer_for(node: fx.Node, index: int) -> tuple[Any, Mapping[str, Any], str] | None:
    """Return a call that does the same into one more argument, and that argument's name.

    A gradient is made by a matmul, by the cast of one, or as the zeros that an embedding adds to.
    """
    if (node.target, index) in WITH_OUT:
        return node.target, node.kwargs, "out"
    if node.target is aten._to_copy.default and node.all_input_nodes[0].target is aten.mm.default:
        return aten.copy_.default, {"src": node.all_input_nodes[0]}, "self"
    return (aten.zero_.default, {}, "self") if is_zeros(node) else None


def kept_buffers(program: Program) -> dict[str, fx.Node]:
    """Return the inputs that the pass has added, by key."""
    return {key: node for key, node in program.inputs.items() if meta_of(node).is_kept_buffer}
