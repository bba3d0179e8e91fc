"""A step leaves a placeholder in `.grad`, which tells code that expects a gradient why not.

With None there, a second optimizer or a clipper would do nothing, and say nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base._torch import tensors_in
from oarlock.base.errors import UsageError
from oarlock.runtime import _torch

aten = torch.ops.aten

#: `Module.to` and `Module.to_empty` call these on a gradient.
_CONVERSIONS = aten.detach.default, aten._to_copy.default, aten.empty_like.default
_NO_GRADIENT = (
    "{} has no gradient to read: to_static's step computes gradients, updates the parameters of "
    "its own optimizer, and drops them, all in one call. To clip them, set Strategy.clip_norm. To "
    "read or change them, use optimizer.register_step_pre_hook. For a second optimizer, give "
    "to_static a list of both. Leave out your own optimizer.step()."
)


class GradientPlaceholder(Tensor):
    """A placeholder has no memory.

    Like None it can be cleared or replaced, but it cannot be read.
    """

    key: str
    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def like(tensor: Tensor, key: str, **changes: Any) -> "GradientPlaceholder":
        dtype, device = changes.get("dtype") or tensor.dtype, changes.get("device") or tensor.device
        placeholder = _torch.wrapper(
            GradientPlaceholder, tensor.shape, tensor.stride(), 0, dtype, device
        )
        placeholder.key = key
        return placeholder  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GradientPlaceholder({self.key!r})"

    def __deepcopy__(self, memo: Any) -> None:
        return None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        placeholder = next(each for each in tensors_in((args, kwargs)) if isinstance(each, cls))
        if func is aten.zero_.default:
            return placeholder
        if func is aten._foreach_zero_.default:
            real = [each for each in args[0] if not isinstance(each, cls)]
            return func(real) if real else None
        if func in _CONVERSIONS:
            return cls.like(placeholder, placeholder.key, **kwargs or {})
        parameter = _torch.accumulating_parameter()
        if parameter is not None and func is aten.add_.Tensor:
            parameter.grad = args[1].clone()
            return placeholder
        if parameter is not None and func is aten.add.Tensor:  # under `create_graph`
            return args[1].clone()
        raise UsageError(_NO_GRADIENT.format(placeholder.key))


def gradient_of(parameter: Tensor) -> Tensor | None:
    return None if isinstance(gradient := parameter.grad, GradientPlaceholder) else gradient
