"""Handlers describe a layout by the dim that each mesh axis shards, or None where there is none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from oarlock.tensor import dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh


def mesh_among(args: Sequence[Any]) -> ProcessMesh:
    return dtensors.layout_of(next(each for each in args if isinstance(each, DTensor))).mesh


def sharded_dims(tensor: Tensor, mesh: ProcessMesh) -> list[int | None]:
    if not isinstance(tensor, DTensor):
        return [None] * mesh.ndim
    return [each.dim if type(each) is Shard else None for each in tensor.placements]


def sharded_layout(mesh: ProcessMesh, dims: Sequence[int | None]) -> Layout:
    return Layout(mesh, tuple(Replicate() if dim is None else Shard(dim) for dim in dims))


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
