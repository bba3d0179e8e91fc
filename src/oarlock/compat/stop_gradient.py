"""Paddle's `stop_gradient` and `trainable`, on PyTorch's tensors.

PyTorch lets a script set any attribute, and pays no heed. These look for the two.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock.base.tensor_methods import is_in_place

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


class _Thread(threading.local):
    is_heeding = False


_THREAD = _Thread()


@contextlib.contextmanager
def heeding() -> Iterator[None]:
    """Inside, every operator pays heed."""
    if _THREAD.is_heeding:
        yield
        return
    _THREAD.is_heeding = True
    try:
        with _Heeding():
            yield
    finally:
        _THREAD.is_heeding = False


def call_heeding(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The flags of its operands, of what it makes on the way and of its results all hold."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    with heeding():
        result = function(*args, **kwargs)
    _heed_in_backward(result)
    return result


class _Heeding(TorchFunctionMode):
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
        is_written = is_in_place(name)
        operands = (*args[:is_written], *map(_heeded, args[is_written:]))
        return func(*operands, **{key: _heeded(each) for key, each in kwargs.items()})


def _heed_in_backward(result: Any) -> None:
    """For a flag that no call sees: one set outside the mode, or after the tensor's last use."""
    if isinstance(result, list | tuple):
        for each in result:
            _heed_in_backward(each)
    elif isinstance(result, Tensor) and _is_real(result) and (node := result.grad_fn):
        attributes, place = vars(result), result.output_nr  # these outlive the tensor

        def drop(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
            is_stopped = _stops(attributes)
            return (*gradients[:place], None, *gradients[place + 1 :]) if is_stopped else None

        node.register_prehook(drop)


def _is_real(tensor: Tensor) -> bool:
    return bool(type(tensor).__torch_dispatch__ == Tensor.__torch_dispatch__)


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
