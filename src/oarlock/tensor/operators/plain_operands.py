"""A plain tensor that meets a sharded one counts as replicated. Samples of it show whether it is.

They are taken in backward, which all ranks of a mesh run alike, and which sees the batch again.
One backward pass is sampled between two checks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base._torch import current_backward, written_arguments
from oarlock.base.dtypes import HALVES
from oarlock.base.errors import CollectiveMismatchError
from oarlock.base.words import name_ranks
from oarlock.comm.describe import describe_tensor
from oarlock.comm.pickles import all_gather_objects
from oarlock.tensor._torch import is_absent, is_traced
from oarlock.tensor.dtensors import layout_of
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.move import transport_over
from oarlock.tensor.operators.operands import tensors_in

_ELEMENTS = 61
#: Ranks that compute a plain tensor each for itself may round differently, also in 16 bits.
_TOLERANCE = 0.05
_SAMPLED = {*HALVES, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool}


class _OperandSamples(NamedTuple):
    backward: int
    taken: list[tuple[str, Tensor]]


_samples: dict[ProcessMesh, _OperandSamples] = {}


def sample_plain_operands(operator: Any, args: Sequence[Any], operands: list[DTensor]) -> None:
    if (backward := current_backward()) == -1:
        return
    samples = _samples.setdefault(layout_of(operands[0]).mesh, _OperandSamples(backward, []))
    if samples.backward != backward or written_arguments(operator):
        return
    is_sharded = not all(x.is_replicate() for each in operands for x in each.placements)
    if not is_sharded or is_absent(operands[0]) or is_traced(operands[0]):
        return
    for each in tensors_in(args):
        has_values = type(each) is Tensor and each.layout is torch.strided and not each.is_meta
        if has_values and each.numel() and each.dtype in _SAMPLED:
            places = torch.arange(_ELEMENTS, device=each.device) * each.numel() // _ELEMENTS
            described = describe_tensor(each.dtype, each.shape)
            samples.taken.append((described, each.detach().take(places)))


def check_plain_operands(mesh: ProcessMesh) -> None:
    """Raise if the mesh's ranks, which must all call this, have had different plain operands."""
    taken = _samples.pop(mesh).taken if mesh in _samples else []
    transport = transport_over(mesh)
    first, *others = all_gather_objects(transport, [(name, x.tolist()) for name, x in taken])
    names = [name for name, _ in first]
    alike = {
        rank: each
        for rank, each in zip(transport.ranks[1:], others, strict=True)
        if [name for name, _ in each] == names
    }
    for index, (name, values) in enumerate(first):
        if odd := [rank for rank, each in alike.items() if _differ(values, each[index][1])]:
            raise CollectiveMismatchError(
                f"The plain tensor {name}, which the model used with a sharded one, has other "
                f"values on {name_ranks(odd)} than on rank {transport.ranks[0]}. It counts as "
                "replicated, so it must be the same on all. Seed the ranks alike, or read batches "
                "with shard_dataloader(loader, mesh)."
            )


def _differ(first: list[Any], second: list[Any]) -> bool:
    if not isinstance(first[0], float):
        return first != second
    both = torch.tensor([first, second], dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0)
    return bool((both[0] - both[1]).abs().max() > _TOLERANCE * both.abs().max())
