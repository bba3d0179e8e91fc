"""Records PyTorch's own functions and methods. What would write in place gives a new value."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.program.static.building import device
from oarlock.program.static.record import kernel, overwrite, record
from oarlock.program.static.state import adopted
from oarlock.program.static.variable import Variable

_OF_RNNS = 6, ("train", "bidirectional", "batch_first")
#: `clone` must find by name whether a call trains. These take such arguments from that position on.
_TO_NAME: dict[Any, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _OF_RNNS),
    **dict.fromkeys((torch.dropout, torch.feature_dropout, torch.alpha_dropout), (2, ("train",))),
    F.scaled_dot_product_attention: (4, ("dropout_p", "is_causal")),
}
_FACTORIES = ("zeros", "ones", "full", "empty", "arange", "linspace", "eye")
RANDOM_FACTORIES = [getattr(torch, each) for each in ("rand", "randn", "randint", "randperm")]
FACTORIES = [*(getattr(torch, each) for each in _FACTORIES), *RANDOM_FACTORIES]


@kernel
def set_value(x: Tensor, index: Any, value: Any) -> Tensor:
    (x := x.clone())[index] = value
    return x


@kernel
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return x.clone().copy_(source)


_REFILLS = {"copy_": copy, "zero_": torch.zeros_like, "fill_": torch.full_like}


def record_torch_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, kwargs = function.__name__, dict(kwargs)
    if kwargs.pop("out", None) is not None:
        raise ArgumentError(f"{name} cannot take out= in a program. Use its result.")
    if function in FACTORIES or kwargs.get("device") is not None:
        kwargs["device"] = device()
    if function is Tensor.view_as or (
        function is Tensor.view and type(args[-1]) is not torch.dtype
    ):
        # No write shows through a view here, and so kernels may choose their strides.
        function = Tensor.reshape if function is Tensor.view else Tensor.reshape_as
    if function is Tensor.to:
        args = [device() if isinstance(each, torch.device | str) else each for each in args]
    if function in _TO_NAME:
        start, keywords = _TO_NAME[function]
        args, kwargs = args[:start], kwargs | dict(zip(keywords, args[start:], strict=False))
    if function is Tensor.__setitem__:
        function = set_value
    elif kwargs.get("inplace"):
        kwargs["inplace"] = False
    elif writes_in_place(function):
        function = _out_of_place(name)
    else:
        learns = function is F.batch_norm and kwargs["training"] and args[1] is not None
        return record(function, args, kwargs, effect=learns)
    target: Variable = adopted(args[0])
    if target is not args[0] and not target.persistable:
        raise ArgumentError(
            f"{name} would write a variable into a plain tensor. Make that one with a variable's "
            "new_zeros, or with layers.zeros."
        )
    overwrite(target, record(function, (target, *args[1:]), kwargs))
    return args[0]


def writes_in_place(function: Any) -> bool:
    name = function.__name__
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _out_of_place(name: str) -> Any:
    if (function := _REFILLS.get(name) or getattr(Tensor, name[:-1], None)) is None:
        raise ArgumentError(f"{name} writes in place, which a program cannot. Use assign.")
    return function
