"""With mixed precision, these passes keep the casts of weights and gradients cheap.

Capture runs the model under `torch.autocast`, so the casts are ordinary nodes. A parameter's cast
becomes its working copy, which is made once a step and sharded as the parameter is. ZeRO then
gathers the 16-bit copy, and not the 32-bit parameter. Each gradient leaves the program in the dtype
in which gradients are summed.
"""

import torch
from torch import fx

from oarlock.base.dtypes import HALVES
from oarlock.graph.analysis import memory
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import (
    InputRole,
    Program,
    meta_of,
    nodes_in,
    origin_of,
    type_of,
    update_meta,
)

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


def sum_dtype(dtype: torch.dtype, reduce_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which the gradient of a parameter of that dtype is summed."""
    return reduce_dtype if dtype in (*HALVES, torch.float32) else dtype


def gradients_to_cast(program: Program, reduce_dtype: torch.dtype) -> list[str]:
    dtypes = ((key, type_of(each).dtype) for key, each in program.outputs.gradients.items())
    return [key for key, dtype in dtypes if sum_dtype(dtype, reduce_dtype) is not dtype]


def cast_gradients(program: Program, reduce_dtype: torch.dtype) -> None:
    """Cast each gradient as soon as it is computed, or take it from before its widening."""
    gradients = dict(program.outputs.gradients)
    for key in gradients_to_cast(program, reduce_dtype):
        node = gradients[key]
        if _widening(node) > 0 and type_of(node.all_input_nodes[0]).dtype is reduce_dtype:
            gradients[key] = node.all_input_nodes[0]
            continue
        arguments, meta = {"self": node, "dtype": reduce_dtype}, meta_of(origin_of(node)[0])
        type = type_of(node)._replace(dtype=reduce_dtype)
        with program.graph.inserting_after(node):
            gradients[key] = program.add(aten._to_copy.default, arguments, type, meta.position())
    program.graph.erase_node(program.graph.find_nodes(op="output")[0])
    program.finish(program.outputs._replace(gradients=gradients))
    program.remove_unused()


def keep_working_copies(program: Program) -> None:
    """Turn each parameter's working copy into an input, which the optimizer's step writes.

    This runs after partitioning. A copy that the step returns must stay in memory of its own.
    """
    owner = memory.owners(program)
    returned = {owner[each] for each in nodes_in([*program.outputs])}
    for cast in [each for each in program.calls() if meta_of(each).is_working_copy]:
        key = meta_of(cast.all_input_nodes[0]).key
        keeps_layout = cast.kwargs.get("memory_format") in (None, torch.preserve_format)
        device = torch.device(cast.kwargs.get("device") or program.device_type)  # type: ignore[arg-type]
        is_plain = key and keeps_layout and device.type == program.device_type
        if is_plain and cast not in returned and f"copy of {key}" not in program.inputs:
            with program.graph.inserting_before(next(iter(program.graph.nodes))):
                copy = program.add_input(f"copy of {key}", InputRole.RUNTIME, type_of(cast))
            update_meta(copy, copy_of=key)
            cast.replace_all_uses_with(copy)
            program.graph.erase_node(cast)


def kept_copies(program: Program) -> dict[str, fx.Node]:
    """Return the inputs that `keep_working_copies` has added, by their parameters' keys."""
    return {key: node for node in program.inputs.values() if (key := meta_of(node).copy_of)}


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
