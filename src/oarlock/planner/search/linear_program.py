"""HiGHS solves a linear program in which some of the variables are binary."""

import time
from collections.abc import Iterable

import numpy as np
from scipy import optimize, sparse

#: Costs are scaled up to this, for HiGHS's tolerances are absolute and would swallow microseconds.
_LARGEST_COST = 1e6


class LinearProgram:
    """Its variables lie between 0 and 1, and the binary ones come first."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self._entries: list[tuple[int, int, float]] = []
        self._bounds: list[tuple[float, float]] = []

    def variable(self, cost: float = 0.0) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def require(self, plus: Iterable[int], minus: Iterable[int], low: float, high: float) -> None:
        row = len(self._bounds)
        self._entries += [(row, each, 1.0) for each in plus] + [(row, each, -1.0) for each in minus]
        self._bounds.append((low, high))

    def solve(self, binaries: int, deadline: float) -> np.ndarray | None:
        """Solve the relaxation, which is nearly integral, and then exactly what it left open."""
        rows, columns, values = zip(*self._entries, strict=True)
        matrix = sparse.csr_array((values, (rows, columns)), (len(self._bounds), len(self.costs)))
        constraints = optimize.LinearConstraint(matrix, *zip(*self._bounds, strict=True))
        costs = np.array(self.costs) * _LARGEST_COST / max(*self.costs, 1e-30)
        is_binary, lowest = np.arange(len(costs)) < binaries, np.zeros(len(costs))
        for integrality in (None, is_binary):
            if (seconds := deadline - time.monotonic()) <= 0:
                return None
            solution: np.ndarray | None = optimize.milp(
                costs,
                integrality=integrality,
                bounds=optimize.Bounds(lowest, 1),
                constraints=constraints,
                options={"time_limit": seconds, "mip_rel_gap": 1e-3},
            ).x
            if solution is None or np.allclose(
                solution[is_binary], solution[is_binary].round(), atol=1e-4
            ):
                return solution
            lowest = (is_binary & (solution > 1 - 1e-6)).astype(float)
        return None
