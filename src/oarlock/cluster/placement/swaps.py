"""Local search on a quadratic assignment: moving one rank to another's seat, or to a free one."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from oarlock.cluster.routes import Matrix

Indices: TypeAlias = npt.NDArray[np.intp]

_MOST_SWEEPS = 12
#: How many moves tabu search looks at in all, and the most that it makes.
_LOOKS, _MOST_MOVES = 3e7, 3000


def cost_of(traffic: Matrix, costs: Matrix, seats: Indices) -> float:
    return float((traffic * costs[np.ix_(seats, seats)]).sum())


class Swaps:
    """Both matrices have zeros on their diagonals. `rent` is what each rank pays for each seat."""

    def __init__(
        self, traffic: Matrix, costs: Matrix, seats: Indices, rent: Matrix | float = 0.0
    ) -> None:
        self.seats = seats.copy()
        self._traffic, self._costs = traffic, costs
        self._between, self._round_trips = traffic + traffic.T, costs + costs.T
        #: What each rank would pay in each seat, were the others to stay.
        self._bills = rent + traffic @ costs[:, seats].T + traffic.T @ costs[seats]
        self._noise = 1e-12 * (cost_of(traffic, costs, seats) or 1)

    def descend(self) -> Indices:
        """Until no move of one rank helps."""
        for _ in range(_MOST_SWEEPS):
            before = self.seats.copy()
            for rank in range(len(before)):
                changes = self._changes(slice(rank, rank + 1))[0]
                if changes[seat := changes.argmin()] < -self._noise:
                    self._move(rank, seat)
            if (self.seats == before).all():
                break
        return self.seats

    def wander(self) -> Indices:
        """Tabu search: the best move, even uphill, but for a while none back. The best it saw."""
        ranks, chance = np.arange(len(self.seats)), np.random.default_rng(0)
        banned_until = np.zeros(self._bills.shape, int)
        best, above_best = self.seats.copy(), 0.0
        moves = min(int(_LOOKS / self._bills.size), _MOST_MOVES)
        # With fewer, it would not get out of the valley that it starts in.
        for turn in range(moves if moves >= 2 * len(ranks) else 0):
            changes, is_banned = self._changes(slice(None)), banned_until > turn
            is_banned[:, self.seats] |= is_banned[:, self.seats].T
            # Seats that are all alike offer endless moves that change nothing.
            is_banned |= abs(changes) <= self._noise
            changes[is_banned & (above_best + changes >= -self._noise)] = np.inf
            changes[ranks, self.seats] = np.inf
            rank, seat = np.unravel_index(changes.argmin(), changes.shape)
            if changes[rank, seat] == np.inf:
                continue
            for each in (rank, *np.flatnonzero(self.seats == seat)):
                banned_until[each, self.seats[each]] = turn + chance.integers(2, len(ranks) + 3)
            self._move(rank, seat)
            if (above_best := above_best + changes[rank, seat]) < -self._noise:
                best, above_best = self.seats.copy(), 0.0
        return best

    def _changes(self, ranks: slice) -> Matrix:
        """For each of these ranks and each seat, what going there adds to the cost."""
        bills, seats = self._bills, self.seats
        paid = bills[np.arange(len(seats)), seats]
        changes: Matrix = bills[ranks] - paid[ranks, None]
        theirs = bills[:, seats[ranks]].T - paid
        changes[:, seats] += (
            theirs + self._between[ranks] * self._round_trips[seats[ranks]][:, seats]
        )
        return changes

    def _move(self, rank: Any, seat: Any) -> None:
        old, others = self.seats[rank], np.flatnonzero(self.seats == seat)
        for traffic, costs in ((self._traffic.T, self._costs.T), (self._traffic, self._costs)):
            moved = traffic[rank] - traffic[others].sum(0)
            affected = np.flatnonzero(moved)
            self._bills[affected] += np.outer(moved[affected], costs[seat] - costs[old])
        self.seats[others], self.seats[rank] = old, seat
