"""A loss's autograd graph shows how the loss was reduced to a number.

The graph shows this even of a loss that the model computes inside, on plain tensors.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from oarlock.parallel._torch import output_shapes, saved, unit_gradient
from oarlock.parallel.autograd_graph import leaf_of, nodes_from

_COPIES = {"Clone", "ToCopy", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_ADDITIONS = {"Add", "Sub", "Rsub"}
_SELECTIONS = {"Index", "MaskedSelect"}
#: These are ATen's numbers for a loss function's `reduction`.
_MEAN, _SUM = 1, 2


class Level(NamedTuple):
    """A level is one call of `sum`, `mean` or a loss function."""

    #: This is the number of elements of its input.
    size: int
    #: These are the elements that count. With `ignore_index` they are fewer.
    items: float
    #: This call and those after it divide their sums by this number.
    divisor: float
    is_mean: bool


class Reduction(NamedTuple):
    """A reduction is the way from a tensor to a number, as in `errors.sum(1).mean() / 2`."""

    #: The last call comes first. There are none if the operator is of another kind.
    levels: tuple[Level, ...]
    #: The loss also multiplies it by this factor.
    factor: float
    #: This is true if it was divided by 1, as by `max(len(batch), 1)`.
    is_divided_by_one: bool
    #: This is the largest weight that it was multiplied by, if the weights add up to 1 or are all
    #: 0.
    unit_weight: float | None


class Edge(NamedTuple):
    """An edge is an input of a node or, without a parent, a tensor that backward starts from."""

    parent: Any
    slot: int
    node: Any


class _Path(NamedTuple):
    edge: Edge
    factor: float
    is_divided_by_one: bool = False
    #: This is the first edge after which the path is not linear.
    term: Edge | None = None


class LossTerms:
    """A loss is the sum of these terms. Each can be given a weight of its own, at its edge."""

    def __init__(self, roots: Iterable[tuple[Any, float]]) -> None:
        """`roots` are the nodes that backward starts from, each with its gradient."""
        #: For each term, this holds its reductions by their nodes.
        self.reductions: dict[Edge, dict[Any, Reduction]] = {}
        #: This is true if some term has been through `weighted_mean`.
        self.has_weighted = False
        pending = [_Path(Edge(None, 0, node), gradient) for node, gradient in roots]
        with torch.no_grad():
            while pending:
                pending += self._followed(pending.pop())

    def _followed(self, path: _Path) -> list[_Path]:
        node = path.edge.node
        if getattr(node, "is_weighted_mean", False):
            self.has_weighted = True
            return []
        if leaf_of(node) is not None:
            return []
        if isinstance(node, BackwardCFunction) or not _is_number(node):
            return self._note(path, (), path)
        if _level(node, 1.0) is not None:
            return self._reduced(path)
        inputs = _inputs(node)
        if not all(_is_number(each.node) for each in inputs):
            return self._note(path, (), path)
        if (scaled := _scaled(path)) is not None:
            return [scaled]
        slopes = node(unit_gradient(node))
        slopes = slopes if isinstance(slopes, tuple) else (slopes,)
        term = path.term if _name(node) in _ADDITIONS else path.term or path.edge
        return [
            path._replace(edge=each, factor=path.factor * float(slopes[each.slot].real), term=term)
            for each in inputs
            if slopes[each.slot] is not None
        ]

    def _reduced(self, start: _Path) -> list[_Path]:
        path, levels, divisor = start, [], 1.0
        while True:
            node = path.edge.node
            if (level := _level(node, divisor)) is not None:
                levels.append(level)
                divisor = level.divisor
                if _name(node) not in ("Sum", "Mean"):
                    return self._note(start, tuple(levels), path)
                path = path._replace(edge=_inputs(node)[0])
            elif (scaled := _scaled(path)) is not None:
                path = scaled
            elif _name(node) == "Stack" and all(_has_no_dims(x.node) for x in _inputs(node)):
                return [path._replace(edge=x, factor=path.factor / divisor) for x in _inputs(node)]
            else:
                return self._note(start, tuple(levels), path)
            if _has_no_dims(path.edge.node):
                return [path._replace(factor=path.factor / divisor)]

    def _note(self, start: _Path, levels: tuple[Level, ...], end: _Path) -> list[_Path]:
        found, node = self.reductions.setdefault(start.term or start.edge, {}), start.edge.node
        factor = end.factor + (found[node].factor if node in found else 0)
        unit_weight = _unit_weight(end.edge.node) if levels else None
        found[node] = Reduction(levels, factor, end.is_divided_by_one, unit_weight)
        return []


def shapes_behind(root: Any) -> int:
    """Return a hash that differs between ranks if the node depends on the local batch size.

    The walk stops at a selection by a mask, where only the number of selected elements matters.
    """
    nodes = nodes_from([root], is_last=lambda node: _name(node) in _SELECTIONS)
    return hash(tuple(sorted(shape for each in nodes for shape in output_shapes(each))))


def is_of_parameters(root: Any) -> bool:
    """Return whether only numbers and parameter-shaped tensors lead to it, as in a penalty."""
    nodes = list(nodes_from([root]))
    known = {output_shapes(each)[0] for each in nodes if leaf_of(each) is not None}
    return all(_is_number(each) or known.issuperset(output_shapes(each)) for each in nodes)


def _level(node: Any, divisor: float) -> Level | None:
    kind = {"Sum": _SUM, "Mean": _MEAN}.get(_name(node)) or saved(node, "reduction")
    if kind not in (_MEAN, _SUM):
        return None
    source, position = next(each for each in node.next_functions if each[0] is not None)
    items = size = math.prod(output_shapes(source)[position])
    if kind == _MEAN:
        if (total := saved(node, "total_weight")) is not None:
            items = total.item()
        divisor *= items / max(math.prod(output_shapes(node)[0]), 1)
    return Level(size, items, divisor, kind == _MEAN)


def _scaled(path: _Path) -> _Path | None:
    """Return the path one node further, if that node only copies or scales its input."""
    node = path.edge.node
    name, inputs = _name(node), _inputs(node)
    if len(inputs) != 1:
        return None
    path, slot = path._replace(edge=inputs[0]), inputs[0].slot
    if name in _COPIES or name == "Neg":
        return path._replace(factor=-path.factor) if name == "Neg" else path
    # This is how cross_entropy with soft labels divides by no samples.
    if name == "Fill" and _has_no_dims(node):
        return path._replace(factor=math.inf)
    if (name, slot) not in (("Mul", 0), ("Mul", 1), ("Div", 0)):
        return None
    other = saved(node, "self" if slot else "other")
    # A tensor with dims may have one element on this rank alone.
    has_dims = getattr(other, "ndim", 0) > 0
    if other is None or (has_dims and not (_has_no_dims(inputs[0].node) and _is_number(node))):
        return None
    if isinstance(number := other.item() if hasattr(other, "item") else other, complex):
        return None
    if name == "Mul":
        return path._replace(factor=path.factor * number)
    factor = path.factor / number if number else path.factor * math.inf
    return path._replace(factor=factor, is_divided_by_one=path.is_divided_by_one or number == 1)


def _unit_weight(node: Any) -> float | None:
    if _name(node) != "Mul" or len(inputs := _inputs(node)) != 1:
        return None
    weights = saved(node, "self" if inputs[0].slot else "other")
    if not (isinstance(weights, torch.Tensor) and weights.is_floating_point() and weights.numel()):
        return None
    is_unit = abs(weights.double().sum().item() - 1) <= 8 * torch.finfo(weights.dtype).eps
    return weights.max().item() if is_unit or not weights.any() else None


def _inputs(node: Any) -> list[Edge]:
    following = enumerate(node.next_functions)
    return [Edge(node, slot, each) for slot, (each, _) in following if each is not None]


def _name(node: Any) -> str:
    is_custom = isinstance(node, BackwardCFunction)
    return "" if is_custom else str(node.name()).partition("Backward")[0]


def _is_number(node: Any) -> bool:
    return [math.prod(each) for each in output_shapes(node)] == [1]


def _has_no_dims(node: Any) -> bool:
    return output_shapes(node) == [()]
