"""`weighted_mean` averages a loss over ranks that hold different amounts of data."""

import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.comm.group import Group
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.transport import Transport
from oarlock.parallel.autograd_graph import keep_zero_gradients_zero, nodes_behind
from oarlock.parallel.negotiation import serve_until_the_loss
from oarlock.parallel.sync import GradientSync, syncs_among
from oarlock.parallel.weighting import provenance, uneven


def weighted_mean(
    loss: Tensor | float, count: Tensor | float, group: Group | None = None
) -> Tensor:
    """Return the mean over all ranks' items, given this rank's mean `loss` over `count` items.

    Every rank gets the same value. Its `backward()`, with `DataParallel` or ZeRO averaging over the
    same ranks, leaves the gradients that one process would get from the whole batch. A plain
    average of the ranks' losses does not, unless their counts are equal. It takes the place of
    the weighting that a mean over a batch from the sharded loader or a dataset gets unasked.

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
    is_number = (
        count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, SupportsFloat)
    )
    if not (is_number and 0 <= float(count) < math.inf):
        raise ArgumentError(f"count must be one number, zero or more, but is {count}.")
    if (transport := world.transport_of(group)) is None:
        return loss

    serve_until_the_loss(transport.ranks)
    count, differentiable = float(count), torch.is_grad_enabled()
    absent = differentiable and not count and not _syncs_behind(loss, transport)
    own = [loss.item() * count if count else 0.0, count, float(absent)]
    totals = torch.tensor(own, dtype=torch.float64, device=transport.control_device)
    transport.all_reduce(totals, ReduceOp.SUM, sync=True)
    total, total_count, absentees = totals.tolist()

    to_join: list[GradientSync] = []
    if 0 < absentees < transport.size:
        syncing = [each.serial for each, syncs in _syncs_behind(loss, transport).items() if syncs]
        serials = set().union(*all_gather_objects(transport, syncing))
        to_join = [
            each for each in syncs_among(transport.ranks) if absent and each.serial in serials
        ]
    if differentiable and not count:
        keep_zero_gradients_zero(nodes_behind([loss]))
        loss = loss if loss.requires_grad else loss.detach().requires_grad_()
    # The wrapper will divide by the number of ranks.
    weight = count * transport.size / total_count if count else 0.0
    mean = total / total_count if total_count else math.nan
    with provenance.as_plain([loss]):
        result: Tensor = _Weighted.apply(loss, mean, weight, to_join)
    return result


class _Weighted(torch.autograd.Function):
    """Forward returns the global mean, and backward this rank's part of the gradient."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, mean: float, weight: float, to_join: Sequence[GradientSync]
    ) -> Tensor:
        ctx.weight, ctx.to_join, ctx.is_weighted_mean = weight, to_join, True
        return loss.new_tensor(mean).reshape(loss.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        uneven.note_weighted_by_hand()
        for sync in ctx.to_join:
            sync.sit_out()
        own = gradient * ctx.weight if ctx.weight else torch.zeros_like(gradient)
        return own, None, None, None


def _syncs_behind(loss: Tensor, transport: Transport) -> dict[GradientSync, bool]:
    """Return the syncs that a backward from `loss` would reach, and whether each would average."""
    nodes = list(nodes_behind([loss]))
    verdicts = {each: each.would_sync(nodes) for each in syncs_among(transport.ranks)}
    return {each: verdict for each, verdict in verdicts.items() if verdict is not None}
