"""These functions bring any value into the layout of a given tensor."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.comm import world
from oarlock.tensor._torch import assemble, local_of
from oarlock.tensor.dtensors import layout_of, piece_of
from oarlock.tensor.gather import read
from oarlock.tensor.layout import Layout
from oarlock.tensor.patches import fill_from


def shard_like(value: Tensor, like: Tensor) -> Tensor:
    """Return the elements of `value` that match this rank's shard of `like`, perhaps as a view.

    `value` is broadcast to the shape of `like`, unless it is a scalar, which would then promote
    dtypes otherwise.
    """
    if not isinstance(like, DTensor):
        return read(value)
    layout = layout_of(like)
    if isinstance(value, DTensor):
        if value.shape == like.shape and (layout_of(value) == layout or not layout.is_grouped):
            return piece_of(value, layout)
        whole = piece_of(value, Layout.replicated(layout.mesh))
    else:
        whole = value.detach()
    if world.get_rank() not in layout.mesh:
        return whole.new_zeros(0 if value.dim() else ())
    if like.dim() and not whole.dim():
        return whole
    if not layout.is_grouped:
        return piece_of(whole.expand(like.shape), layout)
    shard = whole.new_empty(local_of(like).shape)
    target = assemble(shard, like.device_mesh, like.placements, like.shape, like.stride())
    fill_from(target, whole.expand(like.shape), "a tensor")
    return shard


@torch.no_grad()
def store(target: Tensor, value: Tensor) -> None:
    """Do `target.copy_(value)` for tensors of one shape, without updating any linked alias."""
    local_of(target).copy_(shard_like(value, target))
