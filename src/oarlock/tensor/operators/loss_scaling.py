"""This module lets a `GradScaler` find an overflow in the gradients of any of several meshes."""

from collections.abc import Sequence
from typing import Any

import torch

from oarlock.base.errors import UsageError
from oarlock.base.words import name_ranks
from oarlock.comm import world
from oarlock.comm.reduce_op import ReduceOp
from oarlock.tensor._torch import local_of
from oarlock.tensor.crossings import partners_beyond
from oarlock.tensor.dtensors import layout_of
from oarlock.tensor.move import transport_over
from oarlock.tensor.operators.operands import distributed_in


def unscale(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Unscale the shards. DTensor would tell only the first gradient's mesh of an overflow."""
    gradients, has_overflowed, inverse_scale = args
    meshes = {layout_of(each).mesh for each in distributed_in(args, kwargs)}
    if others := partners_beyond(meshes):
        raise UsageError(
            f"A GradScaler cannot tell {name_ranks(sorted(others[0]))} of an overflow, as this "
            "optimizer has no gradient there. Run every stage on every rank, with one optimizer "
            "for all of them, or use bfloat16, which needs no scaler."
        )
    operator([*map(local_of, gradients)], local_of(has_overflowed), local_of(inverse_scale))
    if any(world.get_rank() in each for each in meshes):
        transport_over(*meshes).all_reduce(local_of(has_overflowed), ReduceOp.MAX, sync=True)


UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
