"""ZeRO's distributed tensor lives among plain tensors that differ from rank to rank.

DTensor takes a plain operand to be the same everywhere, and its gradient to be the whole batch's.
Under ZeRO neither holds, so a weight is made whole before it meets one.
"""

import copyreg
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial
from torch.return_types import all_return_types

from oarlock.base._torch import ignoring_subclasses, tensors_in, uncompiled
from oarlock.base.errors import UsageError
from oarlock.base.tensor_methods import is_in_place, is_query, name_of
from oarlock.parallel import _torch
from oarlock.parallel.zero.parameters import before_using_shards, in_use
from oarlock.tensor.api import unshard_dtensor
from oarlock.tensor.dtensors import laid_out, layout_of, simplified, wrap
from oarlock.tensor.gather import whole_value
from oarlock.tensor.layout import Layout
from oarlock.tensor.operators.operands import mapped
from oarlock.tensor.saving import reduce_distributed

_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_RAW_READS = {"data_ptr", "storage", "untyped_storage", "numpy", "__array__"}


def _direct(name: str) -> property:
    attribute = getattr(Tensor, name)

    def get(tensor: Tensor) -> Any:
        with ignoring_subclasses():
            return attribute.__get__(tensor)

    def assign(tensor: Tensor, value: Any) -> None:
        with ignoring_subclasses():
            attribute.__set__(tensor, value)

    return property(get, assign)


class ZeroTensor(DTensor):
    """This is a parameter at level `p_g_os`, or a result computed from such parameters alone."""

    __slots__ = ()

    # Every step reads these, and the way through `__torch_function__` is slow.
    grad, requires_grad, shape = map(_direct, ("grad", "requires_grad", "shape"))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return uncompiled(_call)(func, args, kwargs or {})

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        return unshard_dtensor(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = self.detach().clone()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(clone, self.requires_grad)
        return clone.requires_grad_(self.requires_grad)


copyreg.pickle(ZeroTensor, reduce_distributed)


def as_zero_tensor(tensor: DTensor) -> DTensor:
    tensor.__class__ = ZeroTensor
    return tensor


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_query(name := name_of(func)) or func in _BACKWARDS:
        with ignoring_subclasses():
            return func(*args, **kwargs)
    args, kwargs = mapped(in_use, (args, kwargs))
    tensors = tensors_in((args, kwargs))
    if name in _RAW_READS and type(args[0]) is ZeroTensor:
        raise UsageError(
            f"This weight is sharded, so {name}() has no memory to show. To save or read the model "
            "whole, as save_pretrained does, use the copy that gather_model() gives on all ranks."
        )
    if func is unshard_dtensor or _leave_the_shards(name, args, kwargs, tensors):
        args, kwargs = mapped(_whole, (args, kwargs))
        tensors = []
    if not any(type(each) is ZeroTensor for each in tensors):
        return func(*args, **kwargs)
    before_using_shards()
    with ignoring_subclasses():
        results = func(*args, **kwargs)
        given = set(map(id, tensors))
        is_one = isinstance(results, Tensor) or type(results) in (tuple, list, *all_return_types)
        return mapped(lambda x: x if id(x) in given else _result(x), results) if is_one else results


def _leave_the_shards(name: str, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> bool:
    """Return whether there are plain operands, other than what is being written into shards."""
    first = args[:1] or kwargs.get("tensor")  # `nn.init` passes it by that name.
    targets = tensors_in(first if is_in_place(name) or name == "data" else kwargs.get("out"))
    if any(isinstance(each, DTensor) for each in targets):
        return False
    return not all(isinstance(each, DTensor) for each in tensors)


def _result(tensor: Tensor) -> Tensor:
    """Gather a result without dims, such as a penalty, which is about to join a rank's own loss."""
    if not isinstance(tensor, DTensor):
        return tensor
    tensor = as_zero_tensor(tensor)
    return tensor if tensor.dim() or _torch.base_of(tensor) is not tensor else _whole(tensor)


def _whole(tensor: Tensor) -> Tensor:
    if type(tensor) is not ZeroTensor:
        return tensor
    with ignoring_subclasses():
        return _Unshard.apply(simplified(tensor))  # type: ignore[no-any-return]


class _Unshard(torch.autograd.Function):
    """Forward returns the whole value, and backward the sharded average of the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.layout = layout_of(tensor).reduced()
        return whole_value(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> DTensor:
        mesh = ctx.layout.mesh
        terms = Layout(mesh, (Partial("avg"),) * mesh.ndim)
        return laid_out(wrap(gradient.contiguous(), terms, gradient.shape), ctx.layout)
