"""The mean of a loss over ranks that hold different amounts of data."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.comm.group import Group
from oarlock.comm.objects import everyones
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.transport import Transport
from oarlock.parallel.graph import nodes_behind
from oarlock.parallel.reducer import Reducer, reducers_on


def weighted_mean(
    loss: Tensor | float, count: Tensor | float, group: Group | None = None
) -> Tensor:
    """The mean over all ranks' items, given this rank's mean `loss` over its `count` items.

    Every rank gets the same value. Its `backward()`, with `DataParallel` averaging over the same
    group, leaves the gradients that one process would get from the whole batch. A plain average of
    the ranks' losses does not, unless their counts are equal.

    A rank with no items passes `count=0`, and calls `backward()` like the others. Its `loss` is
    then ignored: it may be the NaN that a mean of nothing gives, or 0 without running the model.
    If no rank has any, the result is NaN and the gradients are zero.
    """
    if not isinstance(loss, Tensor):
        loss = torch.tensor(float(loss))
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ArgumentError(
            f"loss must be one floating-point number, this rank's mean, but is {loss.dtype} of "
            f"shape {list(loss.shape)}."
        )
    if (isinstance(count, Tensor) and count.numel() != 1) or not 0 <= float(count) < math.inf:
        raise ArgumentError(f"count must be one number, zero or more, but is {count}.")
    if (transport := world.transport_of(group)) is None:
        return loss

    count, differentiable = float(count), torch.is_grad_enabled()
    absent = differentiable and not count and not _reducers_behind(loss, transport)
    own = [loss.item() * count if count else 0.0, count, float(absent)]
    totals = torch.tensor(own, dtype=torch.float64, device=transport.home)
    transport.all_reduce(totals, ReduceOp.SUM, sync=True)
    total, total_count, absentees = totals.tolist()

    to_join: list[Reducer] = []
    if 0 < absentees < transport.size:
        syncing = [each.serial for each in _reducers_behind(loss, transport) if each.syncs]
        serials = set().union(*everyones(transport, syncing))
        to_join = [each for each in reducers_on(transport) if absent and each.serial in serials]
    if differentiable and not count:
        _keep_zero_gradients_zero(loss)
        loss = loss if loss.requires_grad else loss.detach().requires_grad_()
    # DataParallel will divide by the number of ranks.
    weight = count * transport.size / total_count if count else 0.0
    mean = total / total_count if total_count else math.nan
    return _Weighted.apply(loss, mean, weight, to_join)  # type: ignore[no-any-return]


class _Weighted(torch.autograd.Function):
    """Forward, the global mean. Backward, this rank's share of the gradient."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, mean: float, weight: float, to_join: Sequence[Reducer]
    ) -> Tensor:
        ctx.weight, ctx.to_join = weight, to_join
        return loss.new_tensor(mean).reshape(loss.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        for reducer in ctx.to_join:
            reducer.sit_out()
        share = gradient * ctx.weight if ctx.weight else torch.zeros_like(gradient)
        return share, None, None, None


def _reducers_behind(loss: Tensor, transport: Transport) -> list[Reducer]:
    nodes = list(nodes_behind([loss]))
    return [each for each in reducers_on(transport) if each.is_among(nodes)]


def _keep_zero_gradients_zero(loss: Tensor) -> None:
    """A zero gradient turns to NaN on its way back through `total / 0`, and would reach all ranks.

    Backward is linear, so a node that is given only zeros has nothing true to lose here. Nodes
    that another loss also reaches are not touched.
    """

    def clean(produced: Any, given: Any) -> Any:
        if any(each is not None and each.any() for each in given):
            return None
        return tuple(None if each is None else each.nan_to_num(0, 0, 0) for each in produced)

    for node in nodes_behind([loss]):
        if node.next_functions:
            node.register_hook(clean)
