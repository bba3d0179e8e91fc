"""A kernel works row by row. A row runs along the last dim, and its length is its width.

Views that leave the rows in their order cost a kernel nothing, and so may lie inside a region.
"""

import math
from typing import Any

import torch
from torch import fx

from oarlock.graph.program import type_of
from oarlock.graph.sizes import is_symbolic

aten = torch.ops.aten
Shape = tuple[int, ...]


def rows_in(shape: Shape) -> int:
    return math.prod(shape[:-1])


def width_of(shape: Shape) -> int:
    return shape[-1] if shape else 1


def columns_taken(node: fx.Node, whole: Shape) -> range | None:
    """Return the columns that a slice, or its backward, takes, if they are a fixed run of a row."""
    given: Any = node.kwargs
    bounds = given["start"], given["end"]
    if given["dim"] % len(whole) != len(whole) - 1 or given.get("step", 1) != 1:
        return None
    if is_symbolic((*bounds, whole[-1])):
        return None
    return range(whole[-1])[slice(*bounds)] or None


def keeps_rows(view: fx.Node) -> bool:
    """Tell whether each row of a view comes from one row of its source, in a way a kernel follows.

    A permutation of the rows can be followed only by storing them in their new order.
    """
    if view.target not in _VIEWS:
        return False
    before, after = type_of(view.all_input_nodes[0]).shape, type_of(view).shape
    if view.target is aten.slice.Tensor:
        return columns_taken(view, before) is not None
    if view.target is aten.permute.default:
        dims: Any = view.kwargs["dims"]
        return dims[-1] == len(dims) - 1 and all(map(is_contiguous_clone, view.users))
    is_as_wide = view.target is aten.expand.default or width_of(before) == width_of(after)
    return is_as_wide and rows_in(before) == rows_in(after)


def is_contiguous_clone(node: fx.Node) -> bool:
    is_clone = node.target is aten.clone.default
    return is_clone and node.kwargs.get("memory_format") is torch.contiguous_format


_VIEWS = (aten.reshape.default, aten.expand.default, aten.slice.Tensor, aten.permute.default)
