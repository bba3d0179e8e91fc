"""This module selects the calls that generated kernels compute.

The choice for a call follows from its own types and from the choices for its operands, and not from
the regions that can be formed. Ranks that hold the same value therefore compute it the same way,
even if the rest of their programs differ.
"""

import math
from enum import StrEnum

import torch
from torch import fx

from oarlock.base.flags import flag
from oarlock.graph.analysis import memory
from oarlock.graph.fusion.formulas import Formula, formula_for
from oarlock.graph.fusion.rows import keeps_rows, width_of
from oarlock.graph.kernels import ops
from oarlock.graph.program import (
    Program,
    RunsOn,
    meta_of,
    operands,
    origin_of,
    result_types,
    type_of,
)

#: A smaller call saves less than compiling it costs, and a narrower row fills no vector.
_LEAST_ELEMENTS, _LEAST_WIDTH = 2**16, 16
#: A kernel keeps a few rows in buffers, which the memory model does not count.
_MOST_WIDTH = 2**18
#: A kernel's operands have at most so many dims. `driver.h` has the same limit.
MOST_DIMS = 8
_CPU_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.bool})


class Fusion(StrEnum):
    """This says which operators are fused."""

    NONE = "none"
    LARGE = "large"
    ALL = "all"

    @staticmethod
    def chosen(fused_passes: bool) -> "Fusion":
        """Return what the strategy's setting, or else the flag, asks for."""
        if fused_passes:
            return Fusion.ALL
        return Fusion.LARGE if flag("FLAGS_fuse_operators") else Fusion.NONE


def fusable_calls(program: Program, fusion: Fusion) -> dict[fx.Node, Formula]:
    """Return the selected calls in order, each with its formula."""
    found: dict[fx.Node, Formula] = {}
    for node in program.calls() if fusion is not Fusion.NONE else ():
        is_large = fusion is Fusion.ALL or any(map(_is_large, (node, *node.all_input_nodes)))
        follows = any(source_of_rows(each) in found for each in node.all_input_nodes)
        if not ((is_large or follows) and (formula := formula_for(node))):
            continue
        frame = formula.frame
        # One number for each row, as a norm computes, stays with the rows that it comes from.
        pays = math.prod(frame) >= _LEAST_ELEMENTS and width_of(frame) >= _LEAST_WIDTH
        pays |= fusion is Fusion.ALL or (follows and width_of(frame) == 1 < math.prod(frame))
        if pays and _is_supported(node, formula, program.device_type):
            found[node] = formula
    return found


def source_of_rows(value: fx.Node) -> fx.Node:
    """Return the call that makes a value's rows, looking through the views that keep them."""
    while keeps_rows(value):
        value = value.all_input_nodes[0]
    return origin_of(value)[0]


def under_views(value: fx.Node) -> fx.Node:
    """Return the value in whose memory this one lies."""
    while source := memory.viewed(value):
        value = source
    return value


def _is_large(node: fx.Node) -> bool:
    return any(each and each.numel >= _LEAST_ELEMENTS for each in result_types(node))


def _is_supported(node: fx.Node, formula: Formula, device_type: str) -> bool:
    meta, frame = meta_of(node), formula.frame
    if meta.runs_on is not RunsOn.EVERY or meta.is_working_copy or meta.overwrites:
        return False
    if getattr(node.kwargs.get("device"), "type", device_type) != device_type:
        return False
    dtypes = {each.dtype for each in result_types(node) if each}
    # A class's index is below the width, so a float holds it exactly.
    indices = "target" if node.target is ops.cross_entropy_backward else None
    dtypes |= {type_of(x).dtype for name, x in operands(node) if name != indices}
    if indices and type_of(node.kwargs[indices]).dtype is not torch.int64:  # type: ignore[arg-type]
        return False
    return (
        dtypes <= (_CPU_DTYPES if device_type == "cpu" else _CPU_DTYPES | {torch.float16})
        and all(frame)
        and len(frame) <= MOST_DIMS
        and (formula.is_pointwise or width_of(frame) <= _MOST_WIDTH)
    )
