"""The cheapest assignment that can be found: by trying all, or by search from several starts."""

import itertools
import math

import numpy as np
import numpy.typing as npt
from scipy.optimize import linear_sum_assignment

from oarlock.cluster.placement.hierarchy import top_down
from oarlock.cluster.placement.swaps import Indices, Swaps, cost_of
from oarlock.cluster.routes import Matrix

_MOST_TRIED = math.perm(9, 8)


def assign(traffic: Matrix, costs: Matrix, allowed: npt.NDArray[np.bool_]) -> Indices | None:
    """Each rank's seat; None if `allowed`, by rank and seat, leaves one without.

    Of assignments that cost the same, it is the one in rank order.
    """
    ranks = np.arange(len(traffic))
    if not allowed[ranks, in_order := _within(allowed, ranks)].all():
        return None
    if not traffic.any() or np.ptp(costs[~np.eye(len(costs), dtype=bool)]) == 0:
        return in_order
    traffic, costs = traffic / traffic.max(), costs / costs.max()
    if math.perm(len(costs), len(ranks)) <= _MOST_TRIED:
        best = _best_of_all(traffic, costs, allowed)
    else:
        rent = np.where(allowed, 0, 4 * traffic.sum())
        starts = (in_order, top_down(traffic, costs), _one_by_one(traffic, costs))
        found = [Swaps(traffic, costs, _within(allowed, x), rent).descend() for x in starts]
        best = min(found, key=lambda each: cost_of(traffic, costs, each))
        best = Swaps(traffic, costs, best, rent).wander()
    gains = cost_of(traffic, costs, best) < cost_of(traffic, costs, in_order) * (1 - 1e-9)
    return best if gains and allowed[ranks, best].all() else in_order


def _within(allowed: npt.NDArray[np.bool_], seats: Indices) -> Indices:
    """Seats that are allowed, if there are any, and as many as possible of these."""
    ranks = np.arange(len(seats))
    if allowed[ranks, seats].all():
        return seats
    penalties = np.where(allowed, 1, 2 * len(seats))
    penalties[ranks, seats] -= 1
    return np.array(linear_sum_assignment(penalties)[1])


def _best_of_all(traffic: Matrix, costs: Matrix, allowed: npt.NDArray[np.bool_]) -> Indices:
    ranks = np.arange(len(traffic))
    orders = itertools.permutations(range(len(costs)), len(ranks))
    seats: Indices = np.fromiter(orders, np.dtype((np.intp, len(ranks))))
    seats = seats[allowed[ranks, seats].all(axis=1)]
    pairs = zip(*traffic.nonzero(), strict=True)
    totals = sum(traffic[i, j] * costs[seats[:, i], seats[:, j]] for i, j in pairs)
    return np.array(seats[np.argmin(totals)])


def _one_by_one(traffic: Matrix, costs: Matrix) -> Indices:
    """The rank most tied to those seated takes its cheapest seat. It suits a ring or a torus."""
    weights, trips = traffic + traffic.T, costs + costs.T
    seats, pull = np.full(len(traffic), -1), 1e-9 * weights.sum(1)
    penalties = 1e-12 * trips.sum(1)
    for _ in seats:
        rank = np.where(seats < 0, pull, -1).argmax()
        peers = np.flatnonzero((seats >= 0) & (weights[rank] > 0))
        seats[rank] = (penalties + weights[rank, peers] @ trips[seats[peers]]).argmin()
        penalties[seats[rank]] = np.inf
        pull += weights[rank]
    return seats
