"""The anchor's gradient, as a script sees it: the norm of the rows'.

Scaling that number scales the rows, but to bound it is not to bound them. So it notices.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from oarlock.base._torch import ignoring_subclasses
from oarlock.base.errors import UsageError

if TYPE_CHECKING:
    from oarlock.sparse.gradient import Gradient

_BOUNDING = {"clamp", "clip", "clamp_min", "clamp_max"}
#: What they make of a norm says nothing of what they would make of the rows.
_NOT_LINEAR = {*_BOUNDING, "hardtanh", "minimum", "maximum", "sign", "tanh"}
_NOT_IN_PLACE = {*_NOT_LINEAR, "add", "sub", "addcmul", "addcdiv", "normal"}
_ALIASES = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]


class RowsNorm(Tensor):
    #: None for what a hook on the anchor is given, when the rows have yet to be summed.
    gradient: "Gradient | None"

    @staticmethod
    def of(anchors: Tensor, gradient: "Gradient | None") -> "RowsNorm":
        with ignoring_subclasses():
            norm = anchors.as_subclass(RowsNorm)
        norm.gradient = gradient
        return norm

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        first = args[0] if args else None
        with ignoring_subclasses():
            if type(first) is Tensor:  # as in an optimizer's arithmetic
                return func(*args, **(kwargs or {}))
            norms = [
                x
                for x in (first if isinstance(first, list | tuple) else [first])
                if type(x) is RowsNorm
            ]
            if norms and (method := _bounding_method(func, norms)):
                return _bounded(norms, method, func, args, kwargs or {})
            result = func(*args, **(kwargs or {}))
        return RowsNorm.of(result, args[0].gradient) if func in _ALIASES else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        with ignoring_subclasses():
            return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _bounding_method(func: Any, norms: Sequence[RowsNorm]) -> str | None:
    """None if the call leaves the norms alone, or scales them."""
    name = getattr(func, "__name__", "").removeprefix("_foreach_")
    stem, is_in_place = name.removesuffix("_"), name.endswith("_")
    if stem not in (_NOT_IN_PLACE if is_in_place else _NOT_LINEAR):
        return None
    if is_in_place and stem in _BOUNDING and all(each.gradient for each in norms):
        return stem
    raise UsageError(
        f"{name} cannot reach a SparseEmbedding's rows through its parameter's gradient, which is "
        "only their norm. After backward, scale it, or use clip_grad_norm_, clip_grad_value_ or "
        "grad.clamp_. Or leave the table's parameter out."
    )


def _bounded(
    norms: Sequence[Any], method: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    earlier = [each.clone() for each in norms]
    result = func(*args, **kwargs)  # its list may have other tensors too
    for norm, value in zip(norms, earlier, strict=True):
        norm.gradient.bound(norm.copy_(value), operator.methodcaller(method, *args[1:], **kwargs))
    return result
