"""The whole value of a distributed tensor, and which ranks can have it."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.comm.group import Group
from oarlock.tensor._torch import local_of
from oarlock.tensor.dtensors import laid_out, layout_of, piece_of
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh

#: By the job's default group.
_stage_meshes: WeakKeyDictionary[Group, set[ProcessMesh]] = WeakKeyDictionary()


def declare_stage_meshes(meshes: Iterable[ProcessMesh]) -> None:
    """A script does not know which stage has which weight, so all its ranks read all of them."""
    if meshes := set(meshes):
        _stage_meshes.setdefault(world.default_group(), set()).update(meshes)


def is_staged(tensor: Tensor) -> bool:
    """Whether it lies on a stage of a planned pipeline."""
    return (
        bool(_stage_meshes)
        and isinstance(tensor, DTensor)
        and layout_of(tensor).mesh in _stage_meshes.get(world.default_group(), ())
    )


def readers_of(tensor: Tensor) -> ProcessMesh:
    """The ranks that take part in `read`."""
    if is_staged(tensor):
        return ProcessMesh(range(world.get_world_size()))
    return layout_of(tensor).mesh


def can_read(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor) or world.get_rank() in readers_of(tensor)


def read(tensor: Tensor) -> Tensor:
    """The whole value, outside autograd. Of a replicated tensor, it is this rank's own memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    if is_staged(tensor):
        return on_every_rank(tensor)
    _check_inside(mesh := layout_of(tensor).mesh)
    return piece_of(tensor, Layout.replicated(mesh))


def whole_value(tensor: Tensor) -> Tensor:
    """A copy of the whole value, outside autograd. The ranks of its mesh call it, and no others."""
    if not isinstance(tensor, DTensor):
        return tensor
    _check_inside(mesh := layout_of(tensor).mesh)
    return local_of(laid_out(tensor, Layout.replicated(mesh)))


def on_every_rank(tensor: Tensor) -> Tensor:
    """`whole_value`, also for the ranks outside its mesh. All ranks of the job call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh, transport = layout_of(tensor).mesh, world.member_transport(None)
    if world.get_rank() in mesh:
        whole = whole_value(tensor)
    else:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=local_of(tensor).device)
    if mesh.size < transport.size:
        transport.broadcast(whole, mesh.process_ids[0], sync=True)
    return whole


def _check_inside(mesh: ProcessMesh) -> None:
    if world.get_rank() not in mesh:
        raise UsageError(
            f"Rank {world.get_rank()} is outside {mesh!r}, and has no value to read. First "
            "reshard the tensor to a mesh of the ranks that read it."
        )
