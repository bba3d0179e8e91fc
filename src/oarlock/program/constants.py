"""Works out, during a capture, the values that follow from shapes and literals alone."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from oarlock.base.errors import CaptureError
from oarlock.program import _torch
from oarlock.program.program import is_item, type_of
from oarlock.program.source import call

aten = torch.ops.aten

_ATTENTIONS_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LONGEST_MASK_READ = 2**15


class Constants:
    def __init__(self, literals: Mapping[str, Tensor]) -> None:
        """`literals` are by the key of their input, and may grow."""
        self._literals = literals

    def evaluate(self, arguments: Any) -> Any:
        """With a value in place of each node. It raises if one depends on data or on chance."""
        values: dict[fx.Node, Any] = {}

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
        if is_item(node):
            return value(node.args[0])[node.args[1]]
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not is_pointwise or isinstance(node.meta["type"], list):
            return call(node.target, dict(fx.map_arg(node.kwargs, value)))
        # A mask for a large batch would take gigabytes, and all its rows are alike.
        operands = fx.map_arg(node.kwargs, lambda each: _one_row_if_alike(value(each)))
        return call(node.target, dict(operands)).expand(type_of(node).shape)


class CausalMasks(TorchFunctionMode):
    """Tells attention that a constant mask is causal, so that it skips half of its work.

    Hugging Face's models would, but leave out that shortcut when they see fake tensors.
    """

    def __init__(self, constants: Constants, node_of: Callable[[Tensor], fx.Node]) -> None:
        super().__init__()
        self._constants, self._node_of = constants, node_of
        self._is_causal: dict[fx.Node, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        given = attention_arguments(args, kwargs)
        if self._has_causal_mask(given):
            given |= {"attn_mask": None, "is_causal": True}
        return F.scaled_dot_product_attention(**given)

    def _has_causal_mask(self, given: Mapping[str, Any]) -> bool:
        mask, square = given.get("attn_mask"), (given["query"].shape[-2], given["key"].shape[-2])
        if mask is None or mask.dtype is not torch.bool or mask.shape[-2:] != square:
            return False
        if (node := self._node_of(mask)) not in self._is_causal:
            is_readable = square[0] == square[1] <= _LONGEST_MASK_READ
            self._is_causal[node] = is_readable and self._check(node)
        return self._is_causal[node]

    def _check(self, node: fx.Node) -> bool:
        try:
            mask = self._constants.evaluate(node)
        except CaptureError:
            return False
        with _torch.really():
            mask = _one_row_if_alike(mask)
            return torch.equal(mask, torch.ones_like(mask).tril_())


def attention_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(_ATTENTIONS_ARGUMENTS, args, strict=False)) | dict(kwargs or {})


def _one_row_if_alike(tensor: Tensor) -> Tensor:
    if not tensor.dim() or len(tensor) < 2:
        return tensor
    return tensor[:1] if tensor.stride(0) == 0 or bool((tensor == tensor[:1]).all()) else tensor


def _is_impossible_chance(node: Any) -> bool:
    """`rand() < 0`: LayerDrop asks that even when it is off."""
    if node.target is not aten.lt.Scalar or node.meta["type"].shape:
        return False
    return node.kwargs["self"].target is aten.rand.default and bool(node.kwargs["other"] <= 0)
