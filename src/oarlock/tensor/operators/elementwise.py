"""Elementwise operators run on local shards, in the layout of one operand, the leader."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base._torch import written_arguments, written_by
from oarlock.tensor import _torch
from oarlock.tensor.dtensors import layout_of, wrap
from oarlock.tensor.gather import read
from oarlock.tensor.operators.operands import mapped, tensors_in
from oarlock.tensor.scatter import shard_like

aten = torch.ops.aten

#: These are elementwise, though PyTorch has not tagged them so.
_UNTAGGED = {"copy", "_to_copy", "clone", "fill", "zero", "floor_divide", "hardswish"}
_UNTAGGED |= {"empty_like", "full_like", "ones_like", "zeros_like"}
_UNTAGGED |= {"_fused_adagrad", "_fused_adam", "_fused_adamw", "_fused_sgd"}
_FOREACH_REDUCTIONS = {"_foreach_max", "_foreach_norm", "_foreach_powsum"}
#: These take nothing from their operand but its dtype and device.
_FACTORIES = {aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros}


def on_shards(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run it on local shards. In a `_foreach` operator, the first list holds the leaders."""
    if operator.overloadpacket in _FACTORIES:
        return operator(_torch.local_of(args[0]), *args[1:], **kwargs)
    if not _is_elementwise(operator) or "out" in kwargs:
        return NotImplemented
    written, is_list = written_by(operator, args, kwargs), isinstance(args[0], list)
    leaders = args[0] if is_list else written[:1] or _largest(tensors_in(args))
    # A fused optimizer writes to several lists.
    pairs = zip(written, leaders * len(written), strict=False)
    if not leaders or any(_layout(each) != _layout(leader) for each, leader in pairs):
        return NotImplemented
    if any(map(_is_partial, leaders)) and not _adds_terms(operator, args):
        return NotImplemented

    def shards(value: Any) -> Any:
        if not is_list:
            return mapped(lambda each: shard_like(each, leaders[0]), value)
        if isinstance(value, list) and tensors_in(value):
            return list(map(shard_like, value, leaders))
        return mapped(read, value)

    # Shards are contiguous, and the empty one outside a mesh has too few dims for another format.
    keywords = {name: shards(x) for name, x in kwargs.items() if name != "memory_format"}
    results = operator(*map(shards, args), **keywords)
    if written:
        return None if is_list else args[0]
    if is_list:
        return list(map(_laid_out_like, results, leaders))
    return mapped(lambda each: _laid_out_like(each, leaders[0]), results)


@functools.cache
def _is_elementwise(operator: Any) -> bool:
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name.startswith("_foreach_"):
        return name not in _FOREACH_REDUCTIONS
    # An in-place operator often lacks the tag that its twin has.
    twin = getattr(aten, name, None) if written_arguments(operator) else None
    overloads = [getattr(twin, each) for each in twin.overloads()] if twin else [operator]
    return name in _UNTAGGED or any(torch.Tag.pointwise in each.tags for each in overloads)


def _largest(operands: list[Tensor]) -> list[Tensor]:
    """Return a list with the first distributed operand that has the result's shape, if any."""
    shape = torch.broadcast_shapes(*(each.shape for each in operands))
    return [each for each in operands if _layout(each) and each.shape == shape][:1]


def _layout(tensor: Tensor) -> object:
    return layout_of(tensor) if isinstance(tensor, DTensor) else None


def _is_partial(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and bool(layout_of(tensor).partial_axes)


def _adds_terms(operator: Any, args: Sequence[Any]) -> bool:
    """Return whether it adds two partial sums, as accumulation does. That needs no reduction."""
    return (
        operator is aten.add_.Tensor
        and _layout(args[0]) == _layout(args[1])
        and args[0].shape == args[1].shape
        and layout_of(args[0]).reduce_op in ("sum", "avg")
    )


def _laid_out_like(result: Tensor, leader: Tensor) -> Tensor:
    if not isinstance(leader, DTensor):
        return result
    return wrap(result.contiguous(), layout_of(leader), leader.shape)
