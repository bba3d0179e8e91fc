"""Weights a loss by its rank's share of the samples, so that the ranks' average is the batch's."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.base._torch import current_backward
from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.comm.reduce_op import ReduceOp
from oarlock.parallel import deals
from oarlock.parallel._torch import backward_reaches_every_leaf
from oarlock.parallel.deals import Deal
from oarlock.parallel.graph import keep_zero_gradients_zero, nodes_from
from oarlock.parallel.sync import live_syncs
from oarlock.parallel.zero.agenda import serve_until_the_loss

_WAY_OUT = "Call backward() on dist.weighted_mean(loss, number_of_samples)."


class Term(NamedTuple):
    """A loss, which is taken for a mean over its rank's samples."""

    node: Any
    #: The batches that it may be of; none if it is weighted already.
    deals: tuple[Deal, ...]


class _Backward:
    """What is known of the backward pass under way."""

    terms: Sequence[Term] = ()
    is_scaled = False
    #: The last pass that went through `weighted_mean`.
    weighted_by_hand: int | None = None


_NOW = _Backward()


@contextlib.contextmanager
def weighting(terms: Sequence[Term]) -> Iterator[None]:
    """Around a backward pass from the loss that these terms make up."""
    if not terms:
        yield
        return
    with contextlib.ExitStack() as undo:
        undo.callback(vars(_NOW).update, terms=(), is_scaled=False)
        _NOW.terms = terms
        for node, batches in terms:
            if all(each.is_even for each in batches) or not (ranks := _averaging_ranks(node)):
                continue
            _NOW.is_scaled = True
            if (weight := _weight(batches, ranks)) != 1:
                undo.callback(node.register_prehook(functools.partial(_scaled, weight)).remove)
            if not weight:
                keep_zero_gradients_zero(nodes_from([node]))
        yield


def note_weighted_by_hand() -> None:
    _NOW.weighted_by_hand = current_backward()


def refuse_unweighted(
    outputs: Iterable[Tensor], batches: Sequence[Deal], ranks: Iterable[int]
) -> None:
    """Has a backward through these outputs raise, if it needs a weight and has got none."""

    def check(_: Tensor) -> None:
        is_weighted = _NOW.terms or _NOW.weighted_by_hand == current_backward()
        if is_weighted or not backward_reaches_every_leaf():
            return
        if any(len(set(_counts(x, sorted(ranks)))) > 1 for x in batches if not x.is_even):
            raise UsageError(
                "The ranks have different numbers of this batch's samples, and the loss cannot be "
                f"traced to the batch, so it cannot be weighted for you. {_WAY_OUT}"
            )

    for each in outputs:
        each.register_hook(torch.utils.hooks.unserializable_hook(check))


def weight_on_servers(asked: float | None) -> float:
    """What the gradients of the backward under way count for, in a mean that servers take."""
    if _NOW.is_scaled:
        return 1.0
    if asked is not None:
        return asked
    batches = [each for term in _NOW.terms for each in term.deals]
    if not _NOW.terms and _NOW.weighted_by_hand != current_backward():
        batches = list(deals.candidates())
    for each in batches:
        deals.claim(each)
    if all(each.is_even for each in batches):
        return 1.0
    if len(set(batches)) > 1:
        raise UsageError(
            "This loss may be of several batches with different shares, but the servers weight a "
            "backward pass as a whole. Call fleet.weigh_batch(number_of_samples) before it."
        )
    return float(batches[0].own)


def _averaging_ranks(root: Any) -> list[int]:
    if not (syncs := live_syncs()):
        return []
    nodes = list(nodes_from([root]))
    return sorted({x for each in syncs if each.would_sync(nodes) is not None for x in each.ranks})


def _weight(batches: Sequence[Deal], ranks: Sequence[int]) -> float:
    if batches[1:]:
        raise UsageError(
            "Batches with uneven shares have been read ahead or stored, and neither the model's "
            f"inputs nor the labels show which batch this loss is of. {_WAY_OUT}"
        )
    total = sum(_counts(batches[0], ranks))
    # The wrapper will divide by the number of ranks.
    return batches[0].own * len(ranks) / total if total else 0.0


def _counts(deal: Deal, ranks: Sequence[int]) -> list[int]:
    if deal.counts is not None:
        return [deal.counts[rank] for rank in ranks]
    serve_until_the_loss(ranks)
    transport = world.member_transport(world.group_of(ranks))
    counts = torch.zeros(len(ranks), dtype=torch.int64, device=transport.home)
    counts[transport.rank] = deal.own
    transport.all_reduce(counts, ReduceOp.SUM, sync=True)
    return counts.tolist()


def _scaled(weight: float, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(
        x if x is None else x * weight if weight else torch.zeros_like(x) for x in gradients
    )
