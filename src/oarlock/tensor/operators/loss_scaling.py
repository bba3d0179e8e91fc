"""This module lets a `GradScaler` find an overflow in the gradients of any of several meshes."""

from collections.abc import Sequence
from typing import Any

import torch

from oarlock.comm import world
from oarlock.comm.reduce_op import ReduceOp
from oarlock.tensor._torch import local_of
from oarlock.tensor.dtensors import layout_of
from oarlock.tensor.move import transport_over
from oarlock.tensor.operators.operands import distributed_in


def unscale(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Unscale the shards. DTensor would tell only the first gradient's mesh of an overflow."""
    gradients, has_overflowed, inverse_scale = args
    operator([*map(local_of, gradients)], local_of(has_overflowed), local_of(inverse_scale))
    meshes = {layout_of(each).mesh for each in distributed_in(args, kwargs)}
    if any(world.get_rank() in each for each in meshes):
        transport_over(*meshes).all_reduce(local_of(has_overflowed), ReduceOp.MAX, sync=True)


UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
