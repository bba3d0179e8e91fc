"""Tells attention that a constant mask is causal, so that it skips half of its work.

Hugging Face's models would, but leave out that shortcut when they see fake tensors.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from oarlock.base.errors import CaptureError
from oarlock.program import _torch
from oarlock.program.program import type_of
from oarlock.program.recorder import Recorder
from oarlock.program.source import call

_ATTENTIONS_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
#: A long text's mask takes gigabytes, so it is worked out in bands of so many elements.
_BAND, _MOST_AT_ONCE = 2**22, 2**30
#: How much of a mask is read. Its ends do for a step that will not run, and nothing does for a
#: capture that only looks at shapes.
Reading: TypeAlias = Literal["all", "ends", "nothing"]


class CausalMasks(TorchFunctionMode):
    def __init__(self, recorder: Recorder, reading: Reading = "all") -> None:
        super().__init__()
        self._recorder, self._reading = recorder, reading
        self._is_causal: dict[fx.Node, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        given = attention_arguments(args, kwargs)
        if self._has_causal_mask(given):
            given |= {"attn_mask": None, "is_causal": True}
        return F.scaled_dot_product_attention(**given)

    def _has_causal_mask(self, given: Mapping[str, Any]) -> bool:
        mask, length = given.get("attn_mask"), given["query"].shape[-2]
        if mask is None or mask.dtype is not torch.bool:
            return False
        if isinstance(length, torch.SymInt):  # a mask can be read only at one size
            return False
        if (*mask.shape[-2:], given["key"].shape[-2]) != (length,) * 3 or not length:
            return False
        if (node := self._recorder.node(mask)) not in self._is_causal:
            self._is_causal[node] = self._check(node, length)
        return self._is_causal[node]

    def _check(self, mask: fx.Node, length: int) -> bool:
        height = max(_BAND // length, 1)
        starts = range(0, length, height)[::-1]
        whole = functools.cache(functools.partial(self._whole, earlier={}))
        try:
            with _torch.really():
                for start in {"all": starts, "ends": (starts[0], 0), "nothing": ()}[self._reading]:
                    band = _band(mask, slice(start, start + height), whole)
                    rows = min(height, length - start)
                    if (band != torch.ones(rows, length, dtype=torch.bool).tril_(start)).any():
                        return False
        except CaptureError:
            return False
        return True

    def _whole(self, node: fx.Node, earlier: dict[fx.Node, Any]) -> Tensor:
        """Of a batch whose rows are alike, only one."""
        if type_of(node).numel > _MOST_AT_ONCE:
            raise CaptureError("The mask is too large to read")
        tensor: Tensor = self._recorder.known.evaluate(node, earlier).cpu()
        return tensor[:1] if tensor.dim() > 2 and bool((tensor == tensor[:1]).all()) else tensor


def attention_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(_ATTENTIONS_ARGUMENTS, args, strict=False)) | dict(kwargs or {})


def _band(node: Any, rows: slice, whole: Callable[[fx.Node], Tensor]) -> Any:
    """What broadcasts to these rows of its value."""
    if node.target is torch.ops.aten.expand.default:
        return _band(node.kwargs["self"], rows, whole)
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) and "draw" not in node.meta:
        return call(node.target, dict(fx.map_arg(node.kwargs, lambda x: _band(x, rows, whole))))
    tensor = whole(node)
    return tensor[..., rows, :] if tensor.dim() > 1 and tensor.shape[-2] > 1 else tensor
