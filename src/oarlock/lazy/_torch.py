"""This module holds the package's uses of PyTorch's private interfaces (2.11 to 2.13)."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from oarlock.base._torch import attach_hooks_again

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

T = TypeVar("T", bound=Tensor)


@contextlib.contextmanager
def natively() -> Iterator[None]:
    """Inside this block, PyTorch takes every tensor for a plain one."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Inside this block, no mode of the caller's sees or changes an operator."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def is_under_a_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def parameter_class_being_made() -> type | None:
    """Return the subclass of `Parameter` whose constructor called the caller, if one did.

    Given anything but a plain tensor, that constructor would return an instance of another class.
    """
    frame = sys._getframe(2)
    if frame.f_code is not nn.Parameter.__new__.__code__:
        return None
    return None if (kind := frame.f_locals["cls"]) is nn.Parameter else kind


def without_memory(kind: type[T], like: Tensor, device: torch.device) -> T:
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def alias_as(kind: type[T], tensor: Tensor) -> T:
    with natively():
        return Tensor._make_subclass(kind, tensor)


def is_shared(tensor: Tensor) -> bool:
    """Return whether it is in an autograd graph, or a view or a running operator refers to it."""
    with natively():
        return not tensor.is_leaf or tensor._use_count() > 1  # type: ignore[attr-defined]


def make_plain(tensor: Tensor) -> None:
    """The same object becomes a `Tensor` or a `Parameter`, with its attributes and its hooks.

    `torch.utils.swap_tensors` refuses a tensor with weak references, as a recurrent layer's have.
    """
    with natively(), torch.inference_mode(False):
        kind = nn.Parameter if vars(tensor).pop("_is_param", False) else Tensor
        plain = Tensor._make_subclass(kind, tensor, tensor.requires_grad)
        plain.grad = tensor.grad
        plain.__class__, tensor.__class__ = type(tensor), kind
        torch._C._swap_tensor_impl(tensor, plain)
        attach_hooks_again(tensor)
