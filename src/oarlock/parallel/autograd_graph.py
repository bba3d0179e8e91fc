"""Walking an autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward from these tensors could run, once."""
    return nodes_from(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)


def nodes_from(roots: Iterable[Any], is_last: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    seen = set(roots)
    pending = list(seen)
    while pending:
        yield (node := pending.pop())
        if is_last and is_last(node):
            continue
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        pending += following


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if it is of that kind."""
    return getattr(node, "variable", None)


def keep_zero_gradients_zero(nodes: Iterable[Any]) -> None:
    """A zero gradient turns to NaN on its way back through `total / 0`, and would reach all ranks.

    Backward is linear, so a node that is given only zeros has nothing true to lose here. Nodes
    that another loss also reaches are not touched.
    """

    def clean(produced: Any, given: Any) -> Any:
        if any(each is not None and each.any() for each in given):
            return None
        return tuple(None if each is None else each.nan_to_num(0, 0, 0) for each in produced)

    for node in nodes:
        if node.next_functions:
            node.register_hook(clean)
