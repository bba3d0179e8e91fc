"""This module applies DTensor's own rules, except to the calls that they get wrong.

The tests find those calls by running PyTorch's samples of its operators in every kind of layout.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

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
_TAKE_EMPTY_SHARDS = _TAKE_TERMS - {aten.linalg_vector_norm}
_ADD_A_PRODUCT = {aten.addmm, aten.addmv, aten.addbmm, aten.baddbmm}


def by_dtensor_rule(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind, operands = operator.overloadpacket, distributed_in(args, kwargs)
    layouts = list(map(layout_of, operands))
    uneven = [(x, y) for x, y in zip(operands, layouts, strict=True) if not _is_even(x.shape, y)]
    if any(x.shape[dim] == 1 for x, layout in uneven for _, dim in layout.sharded_axes):
        return by_dtensor_rule(operator, *mapped(_broadcastable, (args, kwargs)))
    if not _is_trusted(operator, args, uneven):
        return NotImplemented
    if kind is aten.select_backward:
        args = (*args[:2], args[2] % len(args[1]), *args[3:])
    if any(each.partial_axes for each in layouts) and not _takes_terms(kind, operands, kwargs):
        args, kwargs = mapped(_reduced, args), mapped(_reduced, kwargs)
    if _torch.is_traced(operands[0]):
        args = mapped(functools.partial(_replicated, layouts[0].mesh), args)
    results = _torch.by_dtensor_rule(operator, args, kwargs)
    # A mean of the ranks' means is the mean only if they hold equally much.
    return NotImplemented if uneven and any(map(_is_average, tensors_in([results]))) else results


def index_of_extreme(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Replace DTensor's `argmax` and `argmin`, which take the shards to be even."""
    tensor, dim, keeps_dim = _torch.arguments_by_name(operator, args, kwargs).values()
    if dim is None:
        return NotImplemented
    extreme = aten.max.dim if operator is aten.argmax.default else aten.min.dim
    return extreme(tensor, dim, keeps_dim)[1]


def _is_trusted(operator: Any, args: Sequence[Any], uneven: list[tuple[DTensor, Layout]]) -> bool:
    kind = operator.overloadpacket
    # An empty list of dims means all, and DTensor takes it for none.
    if _is_wrong(kind) or any(type(x) is complex or (type(x) is list and not x) for x in args):
        return False
    if kind in _ADD_A_PRODUCT and not _is_divisible(args[0]):
        return False
    if kind is aten.logsumexp and args[2:] and args[2]:  # it numbers the dims as if none were kept
        return False
    if kind is aten.gather:  # the shards of a shorter index do not line up with its source's
        sizes = enumerate(zip(args[0].shape, args[2].shape, strict=False))
        if any(a != b and dim != args[1] % args[0].dim() for dim, (a, b) in sizes):
            return False
    if not uneven or torch.Tag.pointwise in operator.tags or kind in _TAKE_EMPTY_SHARDS:
        return True
    # Many kernels refuse an empty shard, and would raise on the last rank alone.
    return all(all(y.box(x.shape, y.mesh.process_ids[-1]) or ()) for x, y in uneven)


@functools.cache
def _is_wrong(kind: Any) -> bool:
    return kind in _WRONG or ("linalg" in kind.__name__ and kind not in _TAKE_TERMS)


def _takes_terms(kind: Any, operands: Sequence[DTensor], kwargs: dict[str, Any]) -> bool:
    """Return whether the operator may be given its partial operands without reducing them."""
    is_linear = all(layout_of(each).reduce_op in (None, "sum", "avg") for each in operands)
    if not (is_linear and all(map(_is_divisible, operands))):
        return False
    if kind is aten._to_copy:
        return bool((kwargs.get("dtype") or operands[0].dtype).is_floating_point)
    return kind in _TAKE_TERMS


def _is_divisible(tensor: Tensor) -> bool:
    """DTensor makes a value partial by dividing it by the number of ranks, which spoils an int."""
    return tensor.is_floating_point() or tensor.is_complex()


def _reduced(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) and (layout := layout_of(tensor)).partial_axes:
        return laid_out(tensor, layout.reduced())
    return tensor


def _broadcastable(tensor: Tensor) -> Tensor:
    """Replicate each sharded dim of size 1. The ranks without its element could not broadcast."""
    if not isinstance(tensor, DTensor):
        return tensor
    layout, ones = layout_of(tensor), [dim for dim, size in enumerate(tensor.shape) if size == 1]
    kept = tuple(Replicate() if any(map(p.is_shard, ones)) else p for p in layout.placements)
    return tensor if kept == layout.placements else laid_out(tensor, Layout(layout.mesh, kept))


def _replicated(mesh: ProcessMesh, tensor: Tensor) -> Tensor:
    """Replicate a plain tensor. DTensor does that itself, but not if its sizes are symbolic."""
    is_plain = not isinstance(tensor, DTensor) and tensor.dim()
    return wrap(tensor.contiguous(), Layout.replicated(mesh), tensor.shape) if is_plain else tensor


def _is_average(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and layout_of(tensor).reduce_op == "avg"


def _is_even(shape: Sequence[int], layout: Layout) -> bool:
    sizes = list(shape)
    for axis, dim in layout.sharded_axes:
        sizes[dim], rest = divmod(sizes[dim], layout.mesh.shape[axis])
        if rest:
            return False
    return True


HANDLERS = dict.fromkeys((aten.argmax.default, aten.argmin.default), index_of_extreme)
