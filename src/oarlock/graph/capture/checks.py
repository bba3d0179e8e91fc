"""A value that a step reads only to decide whether to raise becomes a result of the program.

The program computes that truth value, and the runner compares it with what capture assumed.
"""

import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock.base.errors import CaptureError
from oarlock.graph import _torch
from oarlock.graph.capture.builder import Arguments
from oarlock.graph.guards.assertions import Position
from oarlock.graph.guards.watch import unwatched

aten = torch.ops.aten

#: The frames between the model's and ours are in these modules.
_PLUMBING = (
    *("oarlock.graph", "torch._compile", "torch._dynamo", "torch._ops", "torch._tensor"),
    *("torch.overrides", "torch.utils._", "oarlock.parallel.rng"),
)
_TRUTH_VALUES = (aten.equal.default, aten.allclose.default)


def passing_value(func: Any, arguments: Arguments) -> bool | None:
    """If the model calls this only to decide whether to raise, return the answer that passes."""
    if func is not aten._local_scalar_dense.default and func not in _TRUTH_VALUES:
        return None
    if _torch.is_tensor_check((frame := _models_frame()).f_code):
        return True
    position = Position(frame)
    # A function such as `math.isfinite` takes more from a number than whether it is zero.
    if position.is_call and func not in _TRUTH_VALUES and arguments["self"].dtype != torch.bool:
        return None
    return position.value_that_does_not_raise()


def truth_of(func: Any, arguments: Arguments) -> Any:
    """Return the operator's answer as a tensor."""
    if func is aten.allclose.default:
        return aten.all.default(aten.isclose.default.decompose(*arguments.values()))
    if func is aten.equal.default:
        first, second = arguments.values()
        if first.shape != second.shape:
            raise CaptureError("It expects tensors of different shapes to be equal, or not to be")
        return aten.all.default(aten.eq.Tensor(first, second))
    return arguments["self"]


class ComparedItems(TorchFunctionMode):
    """This mode leaves the comparison in `assert x.max().item() < n` to the program."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.item:
            with unwatched():
                is_only_compared = Position(_models_frame()).is_only_compared()
            if is_only_compared:
                return _Item(args[0].detach().view(()))
        return func(*args, **(kwargs or {}))


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "_Item", other: Any) -> Any:
        other = other.tensor if isinstance(other, _Item) else other
        if not isinstance(other, int | float | torch.SymInt | torch.SymFloat | Tensor):
            raise CaptureError(f"It compares a tensor's value with a {type(other).__name__}")
        is_whole = not any(map(_is_fractional, (self.tensor, other)))
        return compare(self.tensor.to(torch.int64 if is_whole else torch.float64), other)

    return method


class _Item:
    """This stands for the result of `item()`, and compares in 64 bits as a Python number would."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))


def _is_fractional(number: Any) -> bool:
    if isinstance(number, Tensor):
        return number.is_floating_point()
    return isinstance(number, float | torch.SymFloat)


def _models_frame() -> types.FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame
