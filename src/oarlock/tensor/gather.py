"""These functions gather a distributed tensor's whole value, and say which ranks can have it."""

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

#: These are the meshes of planned pipeline stages, under the job's default group.
_stage_meshes: WeakKeyDictionary[Group, set[ProcessMesh]] = WeakKeyDictionary()


def declare_stage_meshes(meshes: Iterable[ProcessMesh]) -> None:
    """Let all ranks read tensors on these meshes. A script cannot know a weight's stage."""
    if meshes := set(meshes):
        _stage_meshes.setdefault(world.default_group(), set()).update(meshes)


def is_staged(tensor: Tensor) -> bool:
    """Return whether the tensor lies on one stage of a planned pipeline."""
    return (
        bool(_stage_meshes)
        and isinstance(tensor, DTensor)
        and layout_of(tensor).mesh in _stage_meshes.get(world.default_group(), ())
    )


def readers_of(tensor: Tensor) -> ProcessMesh:
    """Return the ranks that take part in `read`."""
    if is_staged(tensor):
        return ProcessMesh(range(world.get_world_size()))
    return layout_of(tensor).mesh


def can_read(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor) or world.get_rank() in readers_of(tensor)


def read(tensor: Tensor) -> Tensor:
    """Return the whole value, outside autograd. A replicated tensor gives its own memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    if is_staged(tensor):
        return on_every_rank(tensor)
    _check_inside(mesh := layout_of(tensor).mesh)
    return piece_of(tensor, Layout.replicated(mesh))


def whole_value(tensor: Tensor) -> Tensor:
    """Return a copy of the whole value, outside autograd. Exactly the ranks of its mesh call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    _check_inside(mesh := layout_of(tensor).mesh)
    return local_of(laid_out(tensor, Layout.replicated(mesh)))


def on_every_rank(tensor: Tensor) -> Tensor:
    """Return the whole value, even outside the tensor's mesh. All ranks of the job call it."""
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
            "reshard the tensor to a mesh of the ranks that read it. If it is the gradient of a "
            "plain parameter, put that on one mesh, and reshard it to any other that uses it."
        )
