"""Paddle's `stop_gradient` and `trainable`, on PyTorch's tensors.

PyTorch lets a script set any attribute, and pays no heed. These look for the two.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: They are about the tensor itself, and not about its values.
_OF_THE_TENSOR = {"__get__", "__set__", "__deepcopy__", "__reduce_ex__"}
_OF_THE_TENSOR |= {
    "backward",
    "grad",
    "retain_grad",
    "register_hook",
    "register_post_accumulate_grad_hook",
}
_TRANSPOSES: list[Any] = [Tensor.T.__get__, Tensor.mT.__get__]  # type: ignore[attr-defined]


def is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and not _stops(vars(parameter))


class HeedingStopGradient(TorchFunctionMode):
    """Each call gets a stopped tensor detached."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not torch.is_grad_enabled() or (name in _OF_THE_TENSOR and func not in _TRANSPOSES):
            return func(*args, **kwargs)
        is_written = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        operands = (*args[:is_written], *map(_heeded, args[is_written:]))
        return func(*operands, **{key: _heeded(each) for key, each in kwargs.items()})


def heed_in_backward(result: Any) -> None:
    """For a flag that no call sees: one set outside the mode, or after the tensor's last use."""
    if isinstance(result, list | tuple):
        for each in result:
            heed_in_backward(each)
    elif isinstance(result, Tensor) and _is_real(result) and (node := result.grad_fn):
        attributes, place = vars(result), result.output_nr  # these outlive the tensor

        def drop(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
            is_stopped = _stops(attributes)
            return (*gradients[:place], None, *gradients[place + 1 :]) if is_stopped else None

        node.register_prehook(drop)


def _is_real(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ == Tensor.__torch_dispatch__
    return is_plain and not torch.compiler.is_compiling()


def _stops(attributes: Mapping[str, Any]) -> bool:
    return bool(attributes.get("stop_gradient")) or not attributes.get("trainable", True)


def _heeded(operand: Any) -> Any:
    if type(operand) in (list, tuple):
        return type(operand)(map(_heeded, operand))
    if not isinstance(operand, Tensor) or not (attributes := vars(operand)):
        return operand
    if _stops(attributes):
        return operand.detach()
    is_asked = "stop_gradient" in attributes or "trainable" in attributes
    if is_asked and operand.is_floating_point() and not operand.requires_grad:
        operand.requires_grad_()
    return operand
