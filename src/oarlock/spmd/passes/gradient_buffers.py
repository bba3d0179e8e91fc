"""This pass has large gradients written into buffers that the runner keeps from step to step.

A CPU's allocator gives large blocks back to the kernel, and every step would otherwise pay page
faults to get them again.
"""

import torch
from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.program import InputRole, Program, meta_of, type_of, update_meta

_SMALLEST_KEPT_BYTES = 2**20


def keep_gradient_buffers(program: Program) -> None:
    """Add an input for each large gradient that a matmul computes, and make it that one's `out`."""
    owner = memory.owners(program)
    for key, gradient in program.outputs.gradients.items():
        node = owner[gradient]
        if (
            node.target is torch.ops.aten.mm.default
            and type_of(node).nbytes >= _SMALLEST_KEPT_BYTES
        ):
            with program.graph.inserting_before(next(iter(program.graph.nodes))):
                buffer = program.add_input(f"gradient of {key}", InputRole.RUNTIME, type_of(node))
            update_meta(buffer, is_kept_buffer=True)
            update_meta(node, overwrites=[buffer])
            node.update_kwarg("out", buffer)


def kept_buffers(program: Program) -> dict[str, fx.Node]:
    """Return the inputs that the pass has added, by key."""
    return {key: node for key, node in program.inputs.items() if meta_of(node).is_kept_buffer}
