"""This module carries a tensor's shards from one layout to another, unseen by autograd."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oarlock.comm import world
from oarlock.comm.reduce_op import checked_op
from oarlock.comm.transport import Transport
from oarlock.tensor.layout import Box, Layout, box_shape, part
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.routes import NEUTRAL, AllToAllStep, route

COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def transport_over(*meshes: ProcessMesh) -> Transport:
    """Return a transport among all ranks of the meshes. This rank must be one of them."""
    ranks = sorted({rank for mesh in meshes for rank in mesh.process_ids})
    return world.member_transport(world.group_of(ranks))


@torch.no_grad()
def move(local: Tensor, shape: Sequence[int], source: Layout, target: Layout) -> Tensor:
    """Return this rank's shard under `target` as a new tensor, which is empty outside its mesh.

    Every rank of both meshes must call it.
    """
    rank = world.get_rank()
    if rank not in source.mesh and rank not in target.mesh:
        return local.new_empty(0)
    if source.partial_axes and target == source.reduced():
        return _all_reduced(local, source)
    dims = tuple(shape) or (1,)
    piece = local if shape or rank not in source.mesh else local.reshape(1)
    for step in route(dims, source, target, rank):
        piece = _run(step, piece, rank, (source.mesh, target.mesh))
    if (box := target.box(shape, rank)) is None:
        return local.new_empty(0)
    if step.wanted is None:
        return local.new_full(box_shape(box), NEUTRAL[str(target.reduce_op)])
    return piece if shape else piece.reshape(())


def _all_reduced(local: Tensor, layout: Layout) -> Tensor:
    """Make the commonest change with one all-reduce for each axis, instead of two all-to-alls."""
    result, op = local.clone(), checked_op(str(layout.reduce_op), local.dtype)
    for axis in layout.partial_axes:
        group = layout.mesh.get_group(layout.mesh.dim_names[axis])
        world.member_transport(group).all_reduce(result, op, sync=True)
    return result


def _run(
    step: AllToAllStep, local: Tensor, rank: int, meshes: tuple[ProcessMesh, ProcessMesh]
) -> Tensor:
    result = local.new_empty(0 if step.wanted is None else box_shape(step.wanted))
    outgoing = {receiver: part(local, box, step.held) for receiver, box in step.sends.items()}
    own = outgoing.pop(rank, None)
    incoming: dict[int, Tensor] = {}
    terms: dict[Box, list[Tensor]] = {}
    for sender, box in step.receives:
        if sender == rank and own is not None:
            terms.setdefault(box, []).append(own)
        elif step.reduce_op:
            incoming[sender] = local.new_empty(box_shape(box))
            terms.setdefault(box, []).append(incoming[sender])
        else:
            incoming[sender] = part(result, box, step.wanted)
    if step.communicates:
        transport, nothing = transport_over(*meshes), local.new_empty(0)
        outputs, inputs = (
            [side.get(peer, nothing) for peer in transport.ranks] for side in (incoming, outgoing)
        )
        transport.alltoall(outputs, inputs, sync=True)
    for box, tensors in terms.items():
        part(result, box, step.wanted).copy_(_reduced(tensors, step.reduce_op))
    return result


def _reduced(terms: list[Tensor], op: str | None) -> Tensor:
    if op is None:
        return terms[0]
    checked_op(op, terms[0].dtype)
    first = terms[0].float() if terms[0].dtype in (torch.float16, torch.bfloat16) else terms[0]
    total = functools.reduce(COMBINE[op], terms[1:], first)
    return total / len(terms) if op == "avg" else total
