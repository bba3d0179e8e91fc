"""These functions walk an autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Yield, once each, the nodes that a backward pass from these tensors could run."""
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
    """Return the tensor whose gradient this node accumulates, or None for any other node."""
    return getattr(node, "variable", None)


def keep_zero_gradients_zero(nodes: Iterable[Any]) -> None:
    """Stop a zero gradient from turning into NaN on its way back through `total / 0`.

    The NaN would reach all ranks. Backward is linear, so a node that is given only zeros loses
    nothing here. Nodes that another loss also reaches are not touched.
    """

    def clean(produced: Any, given: Any) -> Any:
        if any(each is not None and each.any() for each in given):
            return None
        return tuple(None if each is None else each.nan_to_num(0, 0, 0) for each in produced)

    for node in nodes:
        if node.next_functions:
            node.register_hook(clean)
