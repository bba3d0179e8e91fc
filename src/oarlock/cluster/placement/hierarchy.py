"""Placing from the top down: ranks among racks, then among machines, then among islands."""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from oarlock.cluster.placement.partition import contracted, partition
from oarlock.cluster.placement.swaps import Indices, Swaps, cost_of
from oarlock.cluster.routes import Matrix

#: Links whose costs differ by less are of one level.
_ONE_LEVEL = 1.25
_MOST_FILLINGS = 4


def top_down(traffic: Matrix, costs: Matrix) -> Indices:
    """Each rank's seat."""
    groups = _groups(costs)
    if len(traffic) == 1 or groups.max() in (0, len(costs) - 1):
        return np.arange(len(traffic))
    room = np.bincount(groups)
    mean_costs = contracted(costs, groups) / np.maximum(np.outer(room, room) - np.diag(room), 1)
    choices = (
        _among_groups(traffic, mean_costs, room, sizes)
        for sizes in _fillings(len(traffic), room, mean_costs.diagonal())
    )
    homes = min(choices, key=lambda each: cost_of(traffic, mean_costs, each))
    seats = np.empty(len(traffic), np.intp)
    for group in np.unique(homes):
        ranks, own = np.flatnonzero(homes == group), np.flatnonzero(groups == group)
        seats[ranks] = own[top_down(traffic[np.ix_(ranks, ranks)], costs[np.ix_(own, own)])]
    return seats


def by_nearness(costs: Matrix) -> Indices:
    """The seats in their own order, but for bringing together those that are near each other."""
    groups = _groups(costs)
    if groups.max() in (0, len(costs) - 1):
        return np.arange(len(costs))
    members = (np.flatnonzero(groups == group) for group in dict.fromkeys(groups))
    return np.concatenate([own[by_nearness(costs[np.ix_(own, own)])] for own in members])


def _groups(costs: Matrix) -> Indices:
    """What the seats fall into without their slowest level of links."""
    if len(costs) == 1:
        return np.zeros(1, np.intp)
    tree = linkage(squareform(costs + costs.T, checks=False), "single")
    return np.array(fcluster(tree, tree[-1, 2] / _ONE_LEVEL, "distance") - 1, np.intp)


def _fillings(ranks: int, room: Indices, inner_costs: Matrix) -> Iterator[tuple[int, ...]]:
    """How many ranks go together. With seats to spare, it may pay to fill no group to the brim."""
    orders = np.lexsort((inner_costs, -room)), np.lexsort((-room, inner_costs))
    brims = [room.max(), *(each for each in range(room.max() - 1, 1, -1) if ranks % each == 0)]
    seen = set()
    for brim in brims[:_MOST_FILLINGS]:
        for order in orders:
            filled = np.minimum(np.minimum(room[order], brim).cumsum(), ranks)
            sizes = tuple(sorted(filter(None, np.diff(filled, prepend=0).tolist()), reverse=True))
            if filled[-1] == ranks and sizes not in seen:
                seen.add(sizes)
                yield sizes


def _among_groups(
    traffic: Matrix, mean_costs: Matrix, room: Indices, sizes: tuple[int, ...]
) -> Indices:
    """Each rank's group: the ranks are partitioned, and then the parts are placed."""
    parts = partition(traffic + traffic.T, sizes)
    flows, inner_costs = contracted(traffic, parts), mean_costs.diagonal()
    too_small = (np.array(sizes)[:, None] > room) * 4 * (traffic.sum() * mean_costs.max() + 1)
    rent = np.outer(flows.diagonal(), inner_costs) + too_small
    flows, costs = flows - np.diag(flows.diagonal()), mean_costs - np.diag(inner_costs)
    largest_first = np.argsort(-room, kind="stable")[: len(sizes)]
    return Swaps(flows, costs, largest_first, rent).descend()[parts]
