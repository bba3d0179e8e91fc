"""These classes hold a table's gradient, from the backward pass until the optimizer's step."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from oarlock.base._torch import after_backward, current_backward
from oarlock.sparse.ids import ByIds


class GradientTerms(NamedTuple):
    """A table's gradient is the sum of rows in this process and of a mean on the servers."""

    rows: ByIds | None = None
    #: The factor of the trainers' mean gradient, which synchronous servers hold.
    averaged: float = 0.0


class SummedGradient(NamedTuple):
    """A gradient as a backward pass or a clamp has left it, before any later scaling."""

    terms: GradientTerms = GradientTerms()
    norm: float = 0.0
    #: If `terms.averaged` is not 0, this fetches the mean from the servers.
    fetch_mean: Callable[[], list[ByIds]] = list

    def scaled_to(self, norm: float) -> GradientTerms:
        """Return the terms after a scaling that has turned `self.norm` into `norm`."""
        if norm == self.norm or not self.norm or (math.isnan(norm) and math.isnan(self.norm)):
            return self.terms
        if not norm:
            return GradientTerms()
        (rows, averaged), scale = self.terms, norm / self.norm
        return GradientTerms(rows and ByIds(rows.ids, rows.rows * scale), averaged * scale)


class TableGradient:
    """This collects the row gradients of one table's lookups during a backward pass."""

    def __init__(self) -> None:
        #: Returns the table's parameter. In a static program it returns None.
        self.anchor: Callable[[], Tensor | None] = lambda: None
        self.latest = SummedGradient()
        self._fresh: list[ByIds] = []
        self._backward = -1

    def add(self, rows: ByIds) -> bool:
        """Add one lookup's gradient, and return whether it is the first of this backward pass."""
        if not self._fresh:  # `autograd.grad` accumulates nothing, and must leave nothing behind
            after_backward(self._fresh.clear)
        self._fresh.append(rows)
        earlier, self._backward = self._backward, current_backward()
        return earlier != self._backward

    def take_fresh(self) -> list[ByIds]:
        fresh, self._fresh = self._fresh, []
        return fresh
