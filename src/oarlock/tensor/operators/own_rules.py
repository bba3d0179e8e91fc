"""DTensor's own rules, but for the calls that they get wrong.

The tests find those by running PyTorch's samples of its operators in every kind of layout.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.tensor import _torch
from oarlock.tensor.dtensors import laid_out, layout_of, wrap
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.operators.operands import distributed_in, mapped, tensors_in

aten = torch.ops.aten

_WRONG = {aten._unsafe_masked_index, aten.native_group_norm, aten.native_group_norm_backward}
#: These are given partial operands as they are. Any other gets them reduced.
_TAKE_TERMS = {
    *(aten.add, aten.sub, aten.neg, aten.mul, aten.div, aten.sum, aten.mean),
    *(aten.mm, aten.addmm, aten.bmm, aten.stack, aten.linalg_vector_norm, aten.clone),
    *(aten.empty_like, aten.ones_like, aten.zeros_like, aten.select_backward, aten.slice_backward),
}


def by_own_rule(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind = operator.overloadpacket
    if not _is_trusted(operator, args, operands := distributed_in(args, kwargs)):
        return NotImplemented
    if kind is aten.select_backward:
        args = (*args[:2], args[2] % len(args[1]), *args[3:])
    if kind not in _TAKE_TERMS and not _is_cast_among_floats(kind, args, kwargs):
        args, kwargs = mapped(_reduced, args), mapped(_reduced, kwargs)
    if _torch.is_traced(operands[0]):
        args = mapped(functools.partial(_replicated, layout_of(operands[0]).mesh), args)
    results = _torch.by_own_rule(operator, args, kwargs)
    # A mean of the ranks' means is the mean only if they hold equally much.
    is_average = any(map(_is_average, tensors_in([results])))
    return NotImplemented if is_average and any(map(_is_uneven, operands)) else results


def index_of_extreme(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """DTensor's `argmax` and `argmin` take the shards to be even."""
    tensor, dim, keeps_dim = _torch.arguments_by_name(operator, args, kwargs).values()
    if dim is None:
        return NotImplemented
    extreme = aten.max.dim if operator is aten.argmax.default else aten.min.dim
    return extreme(tensor, dim, keeps_dim)[1]


def _is_trusted(operator: Any, args: Sequence[Any], operands: list[DTensor]) -> bool:
    kind = operator.overloadpacket
    # An empty list of dims means all, and DTensor takes it for none.
    if kind in _WRONG or any(isinstance(x, complex) or _is_empty_list(x) for x in args):
        return False
    if kind in _TAKE_TERMS or torch.Tag.pointwise in operator.tags:
        return True
    if kind is aten.gather:  # the shards of a shorter index do not line up with its source's
        sizes = enumerate(zip(args[0].shape, args[2].shape, strict=False))
        if any(a != b and dim != args[1] % args[0].dim() for dim, (a, b) in sizes):
            return False
    # Many kernels refuse an empty shard, on one rank alone.
    return "linalg" not in kind.__name__ and not any(map(_has_empty_shard, operands))


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


def _has_empty_shard(tensor: DTensor) -> bool:
    layout = layout_of(tensor)
    return not all(layout.box(tensor.shape, layout.mesh.process_ids[-1]) or ())


def _is_cast_among_floats(kind: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return kind is aten._to_copy and (kwargs.get("dtype") or args[0].dtype).is_floating_point


def _reduced(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) and (layout := layout_of(tensor)).partial_axes:
        return laid_out(tensor, layout.reduced())
    return tensor


def _replicated(mesh: ProcessMesh, tensor: Tensor) -> Tensor:
    """DTensor does that by itself, but not to a tensor whose sizes are symbols."""
    is_plain = not isinstance(tensor, DTensor) and tensor.dim()
    return wrap(tensor.contiguous(), Layout.replicated(mesh), tensor.shape) if is_plain else tensor


def _is_average(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and layout_of(tensor).reduce_op == "avg"


def _is_uneven(tensor: DTensor) -> bool:
    layout, sizes = layout_of(tensor), list(tensor.shape)
    for axis, dim in layout.cuts:
        sizes[dim], rest = divmod(sizes[dim], layout.mesh.shape[axis])
        if rest:
            return True
    return False


HANDLERS = dict.fromkeys((aten.argmax.default, aten.argmin.default), index_of_extreme)
