"""These functions convert between our `Layout` and PyTorch's `DTensor`."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from oarlock.base.errors import ArgumentError
from oarlock.base.words import name_ranks
from oarlock.comm import world
from oarlock.comm.group import Group
from oarlock.tensor import _torch
from oarlock.tensor._torch import local_of
from oarlock.tensor.layout import Layout, box_shape, part
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.move import COMBINE, move, transport_over
from oarlock.tensor.routes import NEUTRAL


def check_in_job(mesh: ProcessMesh, tensor: str) -> None:
    size = world.default_group().nranks
    if absent := [rank for rank in mesh.process_ids if rank >= size]:
        raise ArgumentError(
            f"Cannot put {tensor} on {mesh!r}: the job has {name_ranks(range(size))}, and not "
            f"{name_ranks(absent)}."
        )


def device_mesh(mesh: ProcessMesh, device_type: str) -> DeviceMesh:
    """Return PyTorch's mesh. The first call makes its groups, so all its ranks must make it."""
    if device_type == "meta":
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    return _device_mesh(mesh, device_type, world.default_group())


@lru_cache(maxsize=1024)
def _device_mesh(mesh: ProcessMesh, device_type: str, job: Group) -> DeviceMesh:
    job._on_destroy.add(_torch.GROUPS_OF_MESHES.clear)
    # Equal meshes share one, under the names of the first: DTensor would hold them to be different.
    axes = mesh.dim_names if world.get_rank() in mesh else []
    groups = [group for name in axes if (group := mesh.get_group(name).process_group)]
    return _torch.device_mesh(device_type, mesh.mesh, mesh.dim_names, groups)


@lru_cache(maxsize=1024)
def process_mesh(mesh: DeviceMesh) -> ProcessMesh:
    return ProcessMesh(mesh.mesh.tolist(), mesh.mesh_dim_names)


def layout_of(tensor: Tensor) -> Layout:
    assert isinstance(tensor, DTensor)
    return _layout(tensor.device_mesh, tuple(tensor.placements))


@lru_cache(maxsize=4096)
def _layout(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Layout:
    return Layout(process_mesh(mesh), placements)


def wrap(local: Tensor, layout: Layout, shape: Sequence[int]) -> DTensor:
    """Return the distributed tensor of which `local` is this rank's shard, sharing its memory."""
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step *= max(size, 1)
    mesh = device_mesh(layout.mesh, local.device.type)
    tensor = _torch.assemble(local, mesh, layout.placements, shape, stride[::-1])
    if not _torch.is_traced(tensor) and tensor.storage_offset():  # It may be a part of a bucket.
        _torch.sync_wrapper(tensor)
    return tensor


def simplified(tensor: DTensor) -> DTensor:
    """Resolve the special placements that only DTensor's own operators produce and understand."""
    simple = [
        p if type(p) in (Shard, Replicate, Partial) else Replicate() for p in tensor.placements
    ]
    if all(a is b for a, b in zip(simple, tensor.placements, strict=True)):
        return tensor
    return _torch.redistributed(tensor, simple)


def agreed_layout(tensor: DTensor, other: ProcessMesh) -> Layout:
    """Return the tensor's layout, which its mesh first tells to the ranks of `other`.

    DTensor picks a result's placements by what they cost this rank, so a rank outside the mesh,
    to which all cost nothing, may believe in others.
    """
    layout, rank = layout_of(tensor), world.get_rank()
    mesh = layout.mesh
    if all(each in mesh for each in other.process_ids) or not (rank in mesh or rank in other):
        return layout
    known = [Replicate(), *map(Partial, COMBINE), *map(Shard, range(tensor.dim()))]
    transport = transport_over(mesh, other)
    codes = torch.tensor(
        [known.index(each) for each in layout.placements], device=transport.control_device
    )
    transport.broadcast(codes, transport.ranks.index(mesh.process_ids[0]), sync=True)
    _torch.relabel(tensor, [known[code] for code in codes.tolist()])
    return layout_of(tensor)


def piece_of(tensor: Tensor, layout: Layout) -> Tensor:
    """Return this rank's shard under `layout`, in the tensor's memory if that is its layout.

    A plain tensor is taken to be the whole value, on every rank.
    """
    if isinstance(tensor, DTensor):
        if layout_of(tensor) == layout:
            return local_of(tensor)
        tensor = simplified(tensor)
        source = agreed_layout(tensor, layout.mesh)
        return moved(local_of(tensor), tensor.shape, source, layout)
    if (box := layout.box(tensor.shape, world.get_rank())) is None:
        return tensor.new_empty(0)
    if (neutral := neutral_term(layout)) is not None:
        return tensor.new_full(box_shape(box), neutral)
    return part(tensor.detach(), box)


def moved(local: Tensor, shape: Sequence[int], source: Layout, target: Layout) -> Tensor:
    """Do as `move` does, in a way that `torch.compile` can trace too."""
    if not _torch.is_traced(local):
        return move(local, shape, source, target)
    if source.mesh != target.mesh:
        raise _torch.untraceable(torch.ops.aten.copy_.default)
    mesh = device_mesh(source.mesh, local.device.type)
    return _torch.traced_move(local, mesh, source.placements, target.placements, shape)


def neutral_term(layout: Layout) -> int | None:
    """Return the neutral element that this rank holds when a value is made partial.

    It is None on the rank that holds the value itself.
    """
    mesh, rank = layout.mesh, world.get_rank()
    is_later = any(mesh.get_rank_by_dim_and_process_id(axis, rank) for axis in layout.partial_axes)
    return NEUTRAL.get(layout.reduce_op or "") if is_later else None


def laid_out(tensor: Tensor, layout: Layout) -> DTensor:
    """Return a copy of the tensor under `layout`, outside autograd."""
    piece, held = piece_of(tensor, layout), local_of(tensor)
    if piece.is_meta or piece.untyped_storage() is held.untyped_storage():
        piece = piece.clone(memory_format=torch.contiguous_format)
    return wrap(piece.contiguous(), layout, tensor.shape)
