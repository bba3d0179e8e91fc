"""Local search improves a quadratic assignment by swapping two ranks, or moving one."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from oarlock.cluster.routes import Matrix

Indices: TypeAlias = npt.NDArray[np.intp]

_MOST_SWEEPS = 12
#: These limit how many moves tabu search evaluates in all, and how many it makes.
_MOST_EVALUATIONS, _MOST_MOVES = 3e7, 3000


def cost_of(traffic: Matrix, costs: Matrix, assignment: Indices) -> float:
    return float((traffic * costs[np.ix_(assignment, assignment)]).sum())


class SwapSearch:
    """A swap search improves an assignment by moving one rank at a time.

    Both matrices have zeros on their diagonals. `fixed_costs` holds what each rank costs on each
    device, wherever the other ranks are.
    """

    def __init__(
        self, traffic: Matrix, costs: Matrix, assignment: Indices, fixed_costs: Matrix | float = 0.0
    ) -> None:
        self.assignment = assignment.copy()
        self._traffic, self._costs = traffic, costs
        self._between, self._round_trips = traffic + traffic.T, costs + costs.T
        #: This holds what each rank would cost on each device, if the others stayed where they are.
        self._rank_costs = (
            fixed_costs + traffic @ costs[:, assignment].T + traffic.T @ costs[assignment]
        )
        self._noise = 1e-12 * (cost_of(traffic, costs, assignment) or 1)

    def descend(self) -> Indices:
        """Make improving moves until no move of one rank helps, and return the assignment."""
        for _ in range(_MOST_SWEEPS):
            before = self.assignment.copy()
            for rank in range(len(before)):
                changes = self._changes(slice(rank, rank + 1))[0]
                if changes[device := changes.argmin()] < -self._noise:
                    self._move(rank, device)
            if (self.assignment == before).all():
                break
        return self.assignment

    def tabu_search(self) -> Indices:
        """Make the best move, even uphill, but undo no recent one. Return the best state seen."""
        ranks, generator = np.arange(len(self.assignment)), np.random.default_rng(0)
        banned_until = np.zeros(self._rank_costs.shape, int)
        best, above_best = self.assignment.copy(), 0.0
        moves = min(int(_MOST_EVALUATIONS / self._rank_costs.size), _MOST_MOVES)
        # With fewer moves, it would not get out of the local minimum that it starts in.
        for iteration in range(moves if moves >= 2 * len(ranks) else 0):
            changes, is_banned = self._changes(slice(None)), banned_until > iteration
            is_banned[:, self.assignment] |= is_banned[:, self.assignment].T
            # Devices that are all alike offer endless moves that change nothing.
            is_banned |= abs(changes) <= self._noise
            changes[is_banned & (above_best + changes >= -self._noise)] = np.inf
            changes[ranks, self.assignment] = np.inf
            rank, device = np.unravel_index(changes.argmin(), changes.shape)
            if changes[rank, device] == np.inf:
                continue
            for each in (rank, *np.flatnonzero(self.assignment == device)):
                banned_until[each, self.assignment[each]] = iteration + generator.integers(
                    2, len(ranks) + 3
                )
            self._move(rank, device)
            if (above_best := above_best + changes[rank, device]) < -self._noise:
                best, above_best = self.assignment.copy(), 0.0
        return best

    def _changes(self, ranks: slice) -> Matrix:
        """Return, for each of these ranks and each device, what moving there adds to the cost."""
        rank_costs, assignment = self._rank_costs, self.assignment
        current = rank_costs[np.arange(len(assignment)), assignment]
        changes: Matrix = rank_costs[ranks] - current[ranks, None]
        theirs = rank_costs[:, assignment[ranks]].T - current
        changes[:, assignment] += (
            theirs + self._between[ranks] * self._round_trips[assignment[ranks]][:, assignment]
        )
        return changes

    def _move(self, rank: Any, device: Any) -> None:
        old, others = self.assignment[rank], np.flatnonzero(self.assignment == device)
        for traffic, costs in ((self._traffic.T, self._costs.T), (self._traffic, self._costs)):
            moved = traffic[rank] - traffic[others].sum(0)
            affected = np.flatnonzero(moved)
            self._rank_costs[affected] += np.outer(moved[affected], costs[device] - costs[old])
        self.assignment[others], self.assignment[rank] = old, device
