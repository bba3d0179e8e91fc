"""Top-down placement divides the ranks among racks, then machines, and then NVLink islands."""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from oarlock.cluster.placement.partition import contracted, partition
from oarlock.cluster.placement.swaps import Indices, SwapSearch, cost_of
from oarlock.cluster.routes import Matrix

#: Links whose costs differ by less than this factor belong to one level of the hierarchy.
_ONE_LEVEL = 1.25
_MOST_SIZE_CHOICES = 4


def top_down(traffic: Matrix, costs: Matrix) -> Indices:
    """Return each rank's device."""
    groups = _groups(costs)
    if len(traffic) == 1 or groups.max() in (0, len(costs) - 1):
        return np.arange(len(traffic))
    capacity = np.bincount(groups)
    mean_costs = contracted(costs, groups) / np.maximum(
        np.outer(capacity, capacity) - np.diag(capacity), 1
    )
    choices = (
        _among_groups(traffic, mean_costs, capacity, sizes)
        for sizes in _group_sizes(len(traffic), capacity, mean_costs.diagonal())
    )
    chosen = min(choices, key=lambda each: cost_of(traffic, mean_costs, each))
    assignment = np.empty(len(traffic), np.intp)
    for group in np.unique(chosen):
        ranks, own = np.flatnonzero(chosen == group), np.flatnonzero(groups == group)
        assignment[ranks] = own[top_down(traffic[np.ix_(ranks, ranks)], costs[np.ix_(own, own)])]
    return assignment


def by_nearness(costs: Matrix) -> Indices:
    """Order the devices so that near ones are adjacent, and otherwise keep their order."""
    groups = _groups(costs)
    if groups.max() in (0, len(costs) - 1):
        return np.arange(len(costs))
    members = (np.flatnonzero(groups == group) for group in dict.fromkeys(groups))
    return np.concatenate([own[by_nearness(costs[np.ix_(own, own)])] for own in members])


def _groups(costs: Matrix) -> Indices:
    """Return the group that each device falls into once the slowest level of links is removed."""
    if len(costs) == 1:
        return np.zeros(1, np.intp)
    tree = linkage(squareform(costs + costs.T, checks=False), "single")
    return np.array(fcluster(tree, tree[-1, 2] / _ONE_LEVEL, "distance") - 1, np.intp)


def _group_sizes(ranks: int, capacity: Indices, inner_costs: Matrix) -> Iterator[tuple[int, ...]]:
    """Yield candidates for how many ranks go into each group.

    With devices to spare, it may pay to leave every group partly empty.
    """
    orders = np.lexsort((inner_costs, -capacity)), np.lexsort((-capacity, inner_costs))
    limits = [
        capacity.max(),
        *(each for each in range(capacity.max() - 1, 1, -1) if ranks % each == 0),
    ]
    seen = set()
    for limit in limits[:_MOST_SIZE_CHOICES]:
        for order in orders:
            filled = np.minimum(np.minimum(capacity[order], limit).cumsum(), ranks)
            sizes = tuple(sorted(filter(None, np.diff(filled, prepend=0).tolist()), reverse=True))
            if filled[-1] == ranks and sizes not in seen:
                seen.add(sizes)
                yield sizes


def _among_groups(
    traffic: Matrix, mean_costs: Matrix, capacity: Indices, sizes: tuple[int, ...]
) -> Indices:
    """Return each rank's group. The ranks are partitioned, and then the parts are placed."""
    parts = partition(traffic + traffic.T, sizes)
    flows, inner_costs = contracted(traffic, parts), mean_costs.diagonal()
    too_small = (np.array(sizes)[:, None] > capacity) * 4 * (traffic.sum() * mean_costs.max() + 1)
    fixed_costs = np.outer(flows.diagonal(), inner_costs) + too_small
    flows, costs = flows - np.diag(flows.diagonal()), mean_costs - np.diag(inner_costs)
    largest_first = np.argsort(-capacity, kind="stable")[: len(sizes)]
    return SwapSearch(flows, costs, largest_first, fixed_costs).descend()[parts]
