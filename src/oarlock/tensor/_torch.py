"""This room's use of PyTorch's private interfaces. Tried on 2.11, 2.13 and 2.14."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard


def device_mesh(
    device_type: str, ranks: Any, names: Sequence[str], lines: Sequence[ProcessGroup]
) -> DeviceMesh:
    """A mesh over groups that exist already: this rank's line along each axis, if it has any.

    Left to itself, `DeviceMesh` needs every rank of the job, and sorts each line, which scrambles
    the data of a mesh whose ranks do not ascend.
    """
    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=tuple(names), _init_backend=False)
    mesh._dim_group_names = [line.group_name for line in lines]
    getattr(mesh, "_pg_registry", {}).update({line.group_name: line for line in lines})
    return mesh


def assemble(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    stride: Sequence[int],
) -> DTensor:
    """A DTensor around `local` itself, with no copy, check or autograd history."""
    spec = _spec(mesh, tuple(placements), tuple(shape), tuple(stride), local.dtype)
    return DTensor(local.detach(), spec, requires_grad=False)


@lru_cache(maxsize=4096)
def _spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    dtype: torch.dtype,
) -> DTensorSpec:
    """Slow to make, and DTensor's own results share theirs too."""
    meta = TensorMeta(torch.Size(shape), stride, dtype)
    # By default, groups are read as an order among the mesh's axes. Where they are none, 2.11
    # refuses to gather the tensor, and 2.13 scrambles a dim that two axes cut in groups.
    return DTensorSpec(mesh, placements, tensor_meta=meta, use_strided_shard_as_shard_order=False)


def local_of(tensor: Tensor) -> Tensor:
    """The memory that this rank holds of a tensor, distributed or not, outside autograd."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return (local.wait() if isinstance(local, AsyncCollectiveTensor) else local).detach()


def set_local(tensor: Tensor, memory: Tensor) -> None:
    """Has the tensor, distributed or not, hold that memory from now on."""
    (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).data = memory


def groups_of(placement: Placement) -> int:
    """Into how many groups a placement divides its dim before it cuts each; 0 if it cuts none."""
    if isinstance(placement, _StridedShard):
        return int(placement.split_factor)
    return int(isinstance(placement, Shard))


def grouped_shard(dim: int, groups: int) -> Placement:
    return Shard(dim) if groups == 1 else _StridedShard(dim, split_factor=groups)


def redistributed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """`tensor.redistribute`. On 2.11, an operator's result forgets what `_spec` says of groups."""
    mesh, own = tensor.device_mesh, tensor.placements
    if DTensorSpec._maybe_convert_StridedShard_to_shard_order(own, mesh) is None:
        tensor._spec = _spec(mesh, own, tuple(tensor.shape), tensor.stride(), tensor.dtype)
    return tensor.redistribute(placements=placements)


def relabel(tensor: DTensor, placements: Sequence[Placement]) -> None:
    spec = tensor._spec
    tensor._spec = DTensorSpec(spec.mesh, tuple(placements), tensor_meta=spec.tensor_meta)


def register_handlers(handlers: Mapping[Any, Callable[..., Any]]) -> None:
    """DTensor calls `handler(operator, args, kwargs)` in place of its own rule."""
    DTensor._op_dispatcher._custom_op_handlers.update(handlers)


def arguments_by_name(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """All of an operator's arguments, in order, with its defaults filled in."""
    return {
        each.name: args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
        for index, each in enumerate(operator._schema.arguments)
    }


def treat_plain_tensors_as_replicated() -> None:
    """What `implicit_replication()` does, for good, in this thread and its backward passes."""
    torch._C._set_dtensor_allow_implicit_replication(True)
