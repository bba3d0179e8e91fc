"""Each rank's mean is weighted by its number of items, so that the average is the global mean.

One rank cannot tell a sum from a mean: `total / 4` is a mean if it has four samples, and a sum if
all ranks divide by 4. So on uneven batches the ranks compare their losses' reductions.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from oarlock.base._torch import current_backward
from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.transport import Transport
from oarlock.parallel._torch import backward_reaches_every_leaf
from oarlock.parallel.autograd_graph import keep_zero_gradients_zero, nodes_from
from oarlock.parallel.negotiation import serve_until_the_loss
from oarlock.parallel.sync import live_syncs
from oarlock.parallel.weighting import origins
from oarlock.parallel.weighting.origins import Origin
from oarlock.parallel.weighting.reductions import (
    Edge,
    LossTerms,
    Reduction,
    is_of_parameters,
    shapes_behind,
)

_WAY_OUT = (
    "Call backward() on dist.weighted_mean(loss, count), where count is the number of items that "
    "this rank's loss is a mean of, or 1 for the plain average of the ranks' losses."
)
_WAY_OUT_ON_SERVERS = "Call fleet.weigh_batch(number_of_samples) before backward()."

#: There is one weight for each rank.
_Weights: TypeAlias = tuple[float, ...]


class _BackwardState:
    """This object holds what is known about the backward pass under way."""

    #: This is None if the loss has no known origin.
    origin: Origin | None = None
    #: These are the terms that no wrapper averages, and that parameter servers may.
    terms: LossTerms | None = None
    #: This is the last pass that went through `weighted_mean`.
    weighted_by_hand: int | None = None


_NOW = _BackwardState()


@contextlib.contextmanager
def weighting(roots: Sequence[tuple[Any, float]], origin: Origin) -> Iterator[None]:
    """This context weights a backward pass that starts from these nodes and gradients."""
    with contextlib.ExitStack() as undo:
        undo.callback(vars(_NOW).update, origin=None, terms=None)
        _NOW.origin = origin
        if origin.sizes is not None:
            terms = LossTerms(roots)
            if not (ranks := _averaging_ranks(node for node, _ in roots)):
                _NOW.terms = terms
            elif terms.reductions:
                transport = _transport_of(ranks)
                for edge, weights in _weights(terms, origin, transport, _WAY_OUT).items():
                    if weights and weights[transport.rank] != 1:
                        undo.callback(_weight_edge(edge, weights[transport.rank]).remove)
        yield


def note_weighted_by_hand() -> None:
    _NOW.weighted_by_hand = current_backward()


def refuse_unweighted(outputs: Iterable[Tensor], origin: Origin, ranks: Iterable[int]) -> None:
    """Make a backward through these outputs raise, if it may need a weight and has got none."""

    def check(_: Tensor) -> None:
        if _is_untraced() and backward_reaches_every_leaf():
            _refuse_if_uneven(origin, _transport_of(sorted(ranks)), _WAY_OUT)

    for each in outputs:
        each.register_hook(torch.utils.hooks.unserializable_hook(check))


def weight_on_servers(asked: float | None) -> float:
    """Return the weight of the current backward pass in a mean that parameter servers take."""
    origin, terms = _NOW.origin, _NOW.terms
    if origin is not None and origin.sizes is not None and terms is None:  # It has been weighted.
        return 1.0
    if asked is not None:
        return asked
    if _is_untraced() and (untraced := origins.untraced()).sizes is not None:
        _refuse_if_uneven(untraced, _trainers(), _WAY_OUT_ON_SERVERS)
    if origin is None or terms is None or not terms.reductions:
        return 1.0
    # A trainer that has run out of data would leave the others waiting in a collective.
    if not origin.is_in_step and (items := _items_of_plain_mean(terms)) is not None:
        return items
    transport = _trainers()
    plain = (1.0,) * transport.size
    by_edge = _weights(terms, origin, transport, _WAY_OUT_ON_SERVERS)
    found = {x or plain for edge, x in by_edge.items() if x or not is_of_parameters(edge.node)}
    found |= {plain} if terms.has_weighted else set()
    if len(found) > 1:
        raise UsageError(
            "The terms of this loss call for different weights, but the servers weight a backward "
            f"pass as a whole. {_WAY_OUT_ON_SERVERS}"
        )
    return next(iter(found), plain)[transport.rank]


def _is_untraced() -> bool:
    return _NOW.origin is None and _NOW.weighted_by_hand != current_backward()


def _refuse_if_uneven(origin: Origin, transport: Transport, way_out: str) -> None:
    if len(set(all_gather_objects(transport, origin.sizes))) > 1:
        raise _refusal("the loss cannot be traced to its batch", way_out)


def _refusal(reason: str, way_out: str) -> UsageError:
    return UsageError(
        f"The ranks have different numbers of samples, and {reason}, so its gradient cannot be "
        f"weighted for you. {way_out}"
    )


def _averaging_ranks(roots: Iterable[Any]) -> list[int]:
    if not (syncs := live_syncs()):
        return []
    nodes = list(nodes_from(roots))
    return sorted({x for each in syncs if each.would_sync(nodes) is not None for x in each.ranks})


def _transport_of(ranks: Sequence[int]) -> Transport:
    serve_until_the_loss(ranks)
    return world.member_transport(world.group_of(ranks))


def _trainers() -> Transport:
    return world.member_transport(world.init_parallel_env())


def _items_of_plain_mean(terms: LossTerms) -> float | None:
    (edge, reductions), *others = terms.reductions.items()
    if others or edge.parent is not None or edge.node not in reductions:
        return None
    levels = reductions[edge.node].levels
    return float(levels[0].items) if len(levels) == 1 and levels[0].is_mean else None


def _weights(
    terms: LossTerms, origin: Origin, transport: Transport, way_out: str
) -> dict[Edge, _Weights | None]:
    """Return each term's weights, or None for a term with equally many items on every rank.

    All ranks return or raise alike.
    """
    places = [(edge, node) for edge, each in terms.reductions.items() for node in each]
    own = [terms.reductions[edge][node] for edge, node in places]
    form = [len(each) for each in terms.reductions.values()]
    sizes, forms, by_rank = zip(
        *all_gather_objects(transport, (origin.sizes, form, own)), strict=True
    )
    is_uneven, are_alike = len(set(sizes)) > 1, all(each == form for each in forms)
    if not is_uneven:
        # Inputs of equal lengths may still have their samples along another dim.
        if origin.is_traced or not are_alike:
            return {}
    elif not are_alike:
        raise _refusal("their losses are made of different terms", way_out)

    found: dict[Edge, set[_Weights]] = {edge: set() for edge in terms.reductions}
    fixed = []
    for (edge, node), reductions in zip(places, zip(*by_rank, strict=True), strict=True):
        levels = zip(*(each.levels for each in reductions), strict=False)
        depth = next((i for i, x in enumerate(levels) if len({y.size for y in x}) > 1), None)
        if depth is None or (depth and not is_uneven):
            fixed.append((edge, node))
        elif (weights := _weights_at(depth, reductions)) is not None:
            found[edge].add(weights)
        elif is_uneven:
            raise _refusal("the loss is neither a mean nor a sum over them", way_out)
    if fixed and is_uneven:
        shapes = tuple(shapes_behind(node) for _, node in fixed)
        if len(set(all_gather_objects(transport, shapes))) > 1:
            raise _refusal("the loss is not known to be a mean or a sum over them", way_out)
    for edge, node in fixed:
        if found[edge] and not is_of_parameters(node):
            found[edge].add((1.0,) * transport.size)
    if is_uneven and any(len(each) > 1 for each in found.values()):
        raise _refusal("one term of the loss calls for several weights", way_out)
    return {edge: each.pop() if len(each) == 1 else None for edge, each in found.items()}


def _weights_at(depth: int, reductions: Sequence[Reduction]) -> _Weights | None:
    """Return the weights, or None unless the ranks' reductions are all sums or all means."""
    levels = (each.levels[depth] for each in reductions)
    _, items, divisors, are_means = map(np.array, zip(*levels, strict=True))
    factors, has_items = np.array([each.factor for each in reductions]), items > 0
    with np.errstate(all="ignore"):
        slopes = factors / divisors
        is_sum, is_mean = _are_equal(slopes[has_items]), _are_equal((slopes * items)[has_items])
    if is_sum and is_mean and not slopes[has_items].any():
        is_mean = bool(has_items.any() and are_means.all())
    elif is_sum and is_mean and not has_items.all():
        # The others have equal batch sizes, so only the ranks with nothing show which it is.
        is_zeroed = not factors[~has_items].any()
        is_by_hand = is_zeroed and bool(are_means.all())
        is_mean = bool(np.isinf(slopes[~has_items]).all())
        is_mean |= is_zeroed and not is_by_hand and bool(are_means[has_items].all())
        may_be_guarded = any(each.is_divided_by_one for each in reductions)
        is_sum = is_by_hand or (_are_equal(slopes) and not may_be_guarded)
    if is_mean:  # The wrapper will divide by the number of ranks.
        return tuple((items * len(items) / items.sum()).tolist())
    return (1.0,) * len(items) if is_sum and not _are_normalised(reductions, has_items) else None


def _are_normalised(reductions: Sequence[Reduction], has_items: np.ndarray) -> bool:
    """Return whether each rank has scaled its weights to add up to 1, which loses their total."""
    largest = {x.unit_weight for x, has in zip(reductions, has_items, strict=True) if has} - {0}
    # A single 1 may be a mask's. That comes to the same, unless a rank has no samples.
    return None not in largest and bool(largest - {1} if has_items.all() else largest)


def _are_equal(values: np.ndarray) -> bool:
    return bool(np.allclose(values, values[:1], rtol=1e-6, atol=0, equal_nan=True))


def _weight_edge(edge: Edge, weight: float) -> Any:
    """Scale the gradient that flows along the edge, and return the hook's handle."""

    def scale(gradients: Sequence[Tensor | None], *_: Any) -> tuple[Tensor | None, ...]:
        result = list(gradients)
        if (gradient := result[edge.slot]) is not None:
            result[edge.slot] = gradient * weight if weight else torch.zeros_like(gradient)
        return tuple(result)

    if not weight:
        keep_zero_gradients_zero(nodes_from([edge.node]))
    if edge.parent is None:
        return edge.node.register_prehook(scale)
    return edge.parent.register_hook(scale)
