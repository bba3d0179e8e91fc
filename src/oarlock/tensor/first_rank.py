"""A plain tensor that is put on a mesh has one value: the first rank's.

Ranks that were not seeded alike have other values, and would never come to agree.
"""

from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CollectiveMismatchError
from oarlock.base.words import name_ranks
from oarlock.comm import world
from oarlock.comm.describe import describe_tensor
from oarlock.tensor._torch import is_traced, local_of
from oarlock.tensor.bits import bits_of
from oarlock.tensor.dtensors import laid_out, piece_of, wrap
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.move import move, transport_over


def from_first_rank(value: Tensor, layout: Layout) -> DTensor:
    if not _can_differ(value):
        return laid_out(value, layout)
    first = Layout.replicated(ProcessMesh(layout.mesh.process_ids[:1]))
    return wrap(move(value.detach(), value.shape, first, layout), layout, value.shape)


def check_same_as_first_rank(value: Tensor, layout: Layout) -> None:
    """Raise if ranks differ. Taking the first rank's batch would drop the others' samples."""
    if not _can_differ(value) or world.get_rank() not in layout.mesh:
        return
    own, firsts = piece_of(value, layout), local_of(from_first_rank(value, layout))
    transport = transport_over(layout.mesh)
    differs = (bits_of(own) != bits_of(firsts)).any().to(transport.control_device)
    transport.all_gather_single(
        flags := differs.new_empty(transport.size), differs[None], sync=True
    )
    if odd := [rank for rank, flag in zip(transport.ranks, flags.tolist(), strict=True) if flag]:
        raise CollectiveMismatchError(
            f"The tensor {describe_tensor(value.dtype, value.shape)} has other values on "
            f"{name_ranks(odd)} than on rank {layout.mesh.process_ids[0]}. shard_tensor takes the "
            "whole value, the same on every rank. Seed the ranks alike, read batches with "
            "shard_dataloader, or make the tensor with dtensor_from_fn."
        )


def _can_differ(value: Tensor) -> bool:
    return not (isinstance(value, DTensor) or value.is_meta or is_traced(value))
