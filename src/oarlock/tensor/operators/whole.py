"""Any operator can run on gathered operands. That is always right, and the last resort."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base._torch import written_by
from oarlock.base.errors import ArgumentError
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.gather import can_read, read
from oarlock.tensor.layout import Layout
from oarlock.tensor.operators.operands import distributed_in, mapped
from oarlock.tensor.operators.sharded_dims import meta_like
from oarlock.tensor.planned import is_planned
from oarlock.tensor.scatter import store


def on_whole_operands(
    operator: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    whole_of: Callable[[Tensor], Tensor] = read,
) -> Any:
    """Run it on whole operands. Results are replicated, or plain if the planner sharded one."""
    operands, written = distributed_in(args, kwargs), written_by(operator, args, kwargs)
    is_outside = not any(map(can_read, (*operands, *written)))
    if is_outside and not _torch.returns_anything(operator):
        return None
    if is_outside and whole_of is read and _torch.returns_tensors(operator):
        whole_of = meta_like
    wholes: dict[int, Tensor] = {}

    def gathered(tensor: Tensor) -> Tensor:
        if id(tensor) not in wholes:
            is_needed = isinstance(tensor, DTensor) or is_outside
            wholes[id(tensor)] = whole_of(tensor) if is_needed else tensor
        return wholes[id(tensor)]

    results = operator(*mapped(gathered, args), **mapped(gathered, kwargs))
    for target in written:
        if isinstance(target, DTensor) and can_read(target):
            _write_back(target, wholes[id(target)], operator)
    targets = {id(wholes[id(each)]): each for each in written}
    mesh = None if any(map(is_planned, operands)) else dtensors.layout_of(operands[0]).mesh

    def replicated(result: Tensor) -> Tensor:
        if id(result) in targets or mesh is None or result.layout is not torch.strided:
            return targets.get(id(result), result)
        local = _torch.local_of(operands[0]).new_empty(0, dtype=result.dtype)
        local = local if is_outside else result.contiguous()
        return dtensors.wrap(local, Layout.replicated(mesh), result.shape)

    return mapped(replicated, results)


def _write_back(target: DTensor, value: Tensor, operator: Any) -> None:
    if value.shape != target.shape:
        raise ArgumentError(
            f"{operator} would resize a distributed tensor from {list(target.shape)} to "
            f"{list(value.shape)}. Leave out `out=`, and use what it returns."
        )
    if dtensors.layout_of(target).partial_axes:  # no value can be split into the terms of a norm
        _torch.rebind(target, dtensors.simplified(target))
    store(target, value)
