"""A small assignment is solved exhaustively, and a large one by search from several starts."""

import itertools
import math

import numpy as np
import numpy.typing as npt
from scipy.optimize import linear_sum_assignment

from oarlock.cluster.placement.hierarchy import top_down
from oarlock.cluster.placement.swaps import Indices, SwapSearch, cost_of
from oarlock.cluster.routes import Matrix

_MOST_TRIED = math.perm(9, 8)


def assign(traffic: Matrix, costs: Matrix, allowed: npt.NDArray[np.bool_]) -> Indices | None:
    """Return each rank's device, or None if `allowed`, by rank and device, leaves one without.

    Rank order is kept unless another assignment is cheaper.
    """
    ranks = np.arange(len(traffic))
    if not allowed[ranks, in_order := _within(allowed, ranks)].all():
        return None
    if not traffic.any() or np.ptp(costs[~np.eye(len(costs), dtype=bool)]) == 0:
        return in_order
    traffic, costs = traffic / traffic.max(), costs / costs.max()
    if math.perm(len(costs), len(ranks)) <= _MOST_TRIED:
        best = _exhaustive(traffic, costs, allowed)
    else:
        fixed_costs = np.where(allowed, 0, 4 * traffic.sum())
        starts = (in_order, top_down(traffic, costs), _greedy(traffic, costs))
        found = [
            SwapSearch(traffic, costs, _within(allowed, x), fixed_costs).descend() for x in starts
        ]
        best = min(found, key=lambda each: cost_of(traffic, costs, each))
        best = SwapSearch(traffic, costs, best, fixed_costs).tabu_search()
    gains = cost_of(traffic, costs, best) < cost_of(traffic, costs, in_order) * (1 - 1e-9)
    return best if gains and allowed[ranks, best].all() else in_order


def _within(allowed: npt.NDArray[np.bool_], assignment: Indices) -> Indices:
    """Return an allowed assignment, if there is one, that keeps as much as it can of this one."""
    ranks = np.arange(len(assignment))
    if allowed[ranks, assignment].all():
        return assignment
    penalties = np.where(allowed, 1, 2 * len(assignment))
    penalties[ranks, assignment] -= 1
    return np.array(linear_sum_assignment(penalties)[1])


def _exhaustive(traffic: Matrix, costs: Matrix, allowed: npt.NDArray[np.bool_]) -> Indices:
    ranks = np.arange(len(traffic))
    orders = itertools.permutations(range(len(costs)), len(ranks))
    assignment: Indices = np.fromiter(orders, np.dtype((np.intp, len(ranks))))
    assignment = assignment[allowed[ranks, assignment].all(axis=1)]
    pairs = zip(*traffic.nonzero(), strict=True)
    totals = sum(traffic[i, j] * costs[assignment[:, i], assignment[:, j]] for i, j in pairs)
    return np.array(assignment[np.argmin(totals)])


def _greedy(traffic: Matrix, costs: Matrix) -> Indices:
    """Give the rank that talks most to the placed ones its cheapest device, and repeat.

    This suits a ring or a torus.
    """
    weights, trips = traffic + traffic.T, costs + costs.T
    assignment, pull = np.full(len(traffic), -1), 1e-9 * weights.sum(1)
    penalties = 1e-12 * trips.sum(1)
    for _ in assignment:
        rank = np.where(assignment < 0, pull, -1).argmax()
        peers = np.flatnonzero((assignment >= 0) & (weights[rank] > 0))
        assignment[rank] = (penalties + weights[rank, peers] @ trips[assignment[peers]]).argmin()
        penalties[assignment[rank]] = np.inf
        pull += weights[rank]
    return assignment
