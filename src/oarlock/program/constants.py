"""Works out, during a capture, the values that follow from shapes and literals alone."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.base.errors import CaptureError
from oarlock.graph.sizes import is_symbolic
from oarlock.program import _torch
from oarlock.program.program import is_item
from oarlock.program.source import call

aten = torch.ops.aten


class Constants:
    def __init__(self, literals: Mapping[str, Tensor]) -> None:
        """`literals` are by the key of their input, and may grow."""
        self._literals = literals

    def evaluate(self, arguments: Any, earlier: dict[fx.Node, Any] | None = None) -> Any:
        """With a value in place of each node. It raises if one depends on data or on chance.

        Calls that are given the same `earlier` work each value out once between them.
        """
        values = {} if earlier is None else earlier

        def value(node: fx.Node) -> Any:
            if node not in values:
                values[node] = self._computed(node, value)
            return values[node]

        with _torch.really():
            return fx.map_arg(arguments, value)

    def _computed(self, node: Any, value: Callable[[fx.Node], Any]) -> Any:
        if node.meta.get("key") in self._literals:
            return self._literals[node.meta["key"]]
        if _is_impossible_chance(node):
            return torch.tensor(False)
        if node.op == "placeholder" or "draw" in node.meta:
            raise CaptureError("It reads a tensor's value, as `if`, item() and float() do")
        if is_symbolic([*node.kwargs.values()]):
            raise CaptureError("It reads a value that follows from a size which changes")
        if is_item(node):
            return value(node.args[0])[node.args[1]]
        return call(node.target, dict(fx.map_arg(node.kwargs, value)))


def _is_impossible_chance(node: Any) -> bool:
    """`rand() < 0`: LayerDrop asks that even when it is off."""
    if node.target is not aten.lt.Scalar or node.meta["type"].shape:
        return False
    return node.kwargs["self"].target is aten.rand.default and bool(node.kwargs["other"] <= 0)
