"""With mixed precision, these passes keep the casts of weights and gradients cheap.

Capture runs the model under `torch.autocast`, so the casts are ordinary nodes. A parameter's cast
becomes its working copy, which is made once a step and sharded as the parameter is. ZeRO then
gathers the 16-bit copy, and not the 32-bit parameter.
"""

import torch
from torch import fx

from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import InputRole, Program, meta_of, type_of, update_meta

aten = torch.ops.aten


def is_cast_of_parameter(node: fx.Node) -> bool:
    """Tell whether a node narrows a parameter. A wider copy would be too large to keep."""
    return _widening(node) < 0 and meta_of(node.all_input_nodes[0]).role is InputRole.PARAMETER


def make_working_copies(program: Program) -> None:
    """Leave one cast of each parameter, at the start, from where its all-gather can start early."""
    copies: dict[tuple[object, ...], fx.Node] = {}
    for cast in [*filter(is_cast_of_parameter, program.calls())]:
        if (copy := copies.setdefault((*cast.kwargs.items(),), cast)) is cast:
            update_meta(cast, is_working_copy=True, backward=False, recomputes=None)
            cast.all_input_nodes[0].append(cast)
        else:
            cast.replace_all_uses_with(copy)
            program.graph.erase_node(cast)
    program.reread_outputs()


def fold_casts_into_sums(program: Program) -> None:
    """Drop a widening cast that only a sum over micro-batches reads, for that widens as it adds.

    This runs after partitioning, so a cast stays wherever a collective reads its result.
    """
    for total in [each for each in program.calls() if each.target is pipeline_ops.accumulate]:
        if _widening(term := total.all_input_nodes[0]) > 0 and len(term.users) == 1:
            total.replace_input_with(term, term.all_input_nodes[0])
            program.graph.erase_node(term)


def _widening(node: fx.Node) -> int:
    """Return the bytes that each element gains, if the node casts one kind of float to another."""
    if node.target is not aten._to_copy.default:
        return 0
    before, after = type_of(node.all_input_nodes[0]).dtype, type_of(node).dtype
    return (after.itemsize - before.itemsize) * (
        before.is_floating_point and after.is_floating_point
    )
