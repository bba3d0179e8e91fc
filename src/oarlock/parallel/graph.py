"""Walking an autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward from these tensors could run, once."""
    seen = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    pending = list(seen)
    while pending:
        yield (node := pending.pop())
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        pending += following


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if it is of that kind."""
    return getattr(node, "variable", None)
