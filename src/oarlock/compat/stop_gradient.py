"""This module gives PyTorch's tensors Paddle's `stop_gradient` and `trainable`.

PyTorch lets a script set any attribute on a tensor, and ignores those that it does not know. A
script from Paddle would therefore train what it meant to freeze. The two properties are additions:
nothing that PyTorch defines is replaced.
"""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock._native import descriptors
from oarlock.base._torch import uncompiled
from oarlock.compat._torch import swap_tensors

#: For each result that was stopped: itself with its history, and the hook that blocks its node.
_STOPPED: Any = WeakTensorKeyDictionary()


def add_stop_gradient() -> None:
    """Add the two properties to `torch.Tensor`, unless it has such names already."""
    properties = {
        "stop_gradient": property(
            lambda x: not x.requires_grad, lambda x, on: uncompiled(_set_stop_gradient)(x, on)
        ),
        "trainable": property(
            lambda x: x.requires_grad, lambda x, on: uncompiled(_set_stop_gradient)(x, not on)
        ),
    }
    for name, each in properties.items():
        if not hasattr(Tensor, name):
            # `torch.compile` would skip the setter of a plain property.
            setattr(Tensor, name, descriptors.getset(Tensor, name, each))


def _set_stop_gradient(tensor: Tensor, stops: bool) -> None:
    if tensor.requires_grad != bool(stops):
        return
    if tensor.grad_fn is not None:
        _detach(tensor)
    elif not stops and tensor in _STOPPED:
        attached, hook = _STOPPED.pop(tensor)
        hook.remove()
        swap_tensors(tensor, attached)
    elif tensor.is_floating_point() or tensor.is_complex():
        tensor.requires_grad = not stops


def _detach(result: Tensor) -> None:
    """Unlike `detach_`, this takes views, can be undone, and holds for earlier uses too."""
    node: Any = result.grad_fn
    index = result.output_nr
    hook = node.register_prehook(lambda all: (*all[:index], None, *all[index + 1 :]))
    swap_tensors(result, attached := result.detach())
    _STOPPED[result] = attached, hook
