"""These handlers concatenate and pad distributed tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.comm import world
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.operators.sharded_dims import (
    mesh_among,
    meta_like,
    sharded_dims,
    sharded_layout,
)

aten = torch.ops.aten


def _cat(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Concatenate. DTensor fails on the `tensor([])` that a key-value cache starts from."""
    given, dim = _torch.arguments_by_name(operator, args, kwargs).values()
    mesh, result = mesh_among(given), operator([meta_like(each) for each in given], dim)
    tensors = [each for each in given if each.dim() == result.dim()]
    leader = next((each for each in tensors if isinstance(each, DTensor)), tensors[0])
    layout = sharded_layout(
        mesh, [None if each == dim % result.dim() else each for each in sharded_dims(leader, mesh)]
    )
    pieces = [dtensors.piece_of(each, layout) for each in tensors]
    local = operator(pieces, dim) if world.get_rank() in mesh else pieces[0].new_empty(0)
    return dtensors.wrap(local.to(result.dtype).contiguous(), layout, result.shape)


def _pad(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Pad with a constant. PyTorch 2.11 can do that only on a mesh of one axis."""
    tensor, widths, mesh = args[0], args[1], mesh_among(args)
    untouched = range(tensor.dim() - len(widths) // 2)
    layout = sharded_layout(
        mesh, [dim if dim in untouched else None for dim in sharded_dims(tensor, mesh)]
    )
    local = dtensors.piece_of(tensor, layout)
    if world.get_rank() in mesh:
        local = operator(local, *args[1:], **kwargs).contiguous()
    return dtensors.wrap(local, layout, operator(meta_like(tensor), widths).shape)


HANDLERS = {aten.cat.default: _cat, aten.constant_pad_nd.default: _pad}
