"""A table's gradient, from its lookups until the optimizer's step.

PyTorch sees a table as one parameter of one element, the anchor, whose `grad` holds the norm of
the rows' gradient. So clipping by norm counts the rows, and whatever scales that number scales
them: clipping, a `GradScaler`, and `zero_grad`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from oarlock.base._torch import after_backward, current_backward, ignoring_subclasses
from oarlock.base.errors import UsageError
from oarlock.sparse.anchor_gradient import AnchorGradient, check_scaled
from oarlock.sparse.ids import ByIds, add_rows, summed


class GradientTerms(NamedTuple):
    rows: ByIds | None = None
    #: How many times it includes the trainers' mean gradient, which the servers hold.
    averaged: float = 0.0


class TableGradient:
    def __init__(self) -> None:
        #: Returns the parameter that settles it, outside programs.
        self.anchor: Callable[[], Tensor | None] = lambda: None
        #: What backward has found since `settle`.
        self._fresh: list[ByIds] = []
        self._backward = -1
        self._terms, self._norm = GradientTerms(), 0.0

    def add(self, rows: ByIds) -> bool:
        """Returns whether these are the first of this backward pass."""
        if not self._fresh:  # `autograd.grad` settles nothing, and must leave nothing behind
            after_backward(self._fresh.clear)
        self._fresh.append(rows)
        earlier, self._backward = self._backward, current_backward()
        return earlier != self._backward

    def settle(self, anchors: Tensor) -> Tensor:
        """Adds what is fresh, and writes the new norm into the anchor's gradient."""
        earlier = self.take(anchors)
        parts, self._fresh = [earlier.rows] * bool(earlier.rows) + self._fresh, []
        rows = summed(parts) if parts else None  # type: ignore[arg-type]
        norm = float(rows.rows.norm()) if rows else 0.0
        return self.set(GradientTerms(rows, earlier.averaged), norm, anchors)

    def bound(self, anchors: Tensor, clamped: Callable[[Tensor], Tensor]) -> None:
        self._check_here("be clipped by value")
        if rows := self.take(anchors).rows:
            rows = ByIds(rows.ids, clamped(rows.rows))
            self.set(GradientTerms(rows), float(rows.rows.norm()), anchors)

    def norm(self, anchors: Tensor, order: float) -> float:
        """That of the rows, as the anchor's gradient has scaled them."""
        self._check_here(f"give a norm of order {order}")
        if not (self._norm and float(anchors) and (rows := self._terms.rows)):
            return 0.0
        scale = abs(float(anchors)) / self._norm if order else 1
        return float(torch.linalg.vector_norm(rows.rows, order)) * scale

    def check(self, anchors: Tensor) -> None:
        """Raises if the script has assigned the anchor anything but a scaled gradient."""
        if self._norm:
            check_scaled(anchors, unless=self._norm)

    def _check_here(self, doing: str) -> None:
        if self._terms.averaged:
            raise UsageError(
                f"The servers hold this table's gradient, so it cannot {doing} here. Clip it by "
                "its 2-norm, or leave the table's parameter out."
            )

    def set(self, terms: GradientTerms, norm: float, anchors: Tensor) -> Tensor:
        self._terms, self._norm = terms, float(anchors.fill_(norm))  # as that has rounded it
        return anchors

    def take(self, anchors: Tensor) -> GradientTerms:
        """It is scaled as the anchor's gradient has been. Nothing is left."""
        with ignoring_subclasses():
            (rows, averaged), norm, now = self._terms, self._norm, float(anchors)
        self._terms, self._norm = GradientTerms(), 0.0
        if now == norm or not norm:
            return GradientTerms(rows, averaged)
        if not now:
            return GradientTerms()
        return GradientTerms(
            rows and ByIds(rows.ids, rows.rows * (now / norm)), averaged * now / norm
        )


class GatherRows(Function):
    """The distinct ids' rows at each of their places."""

    @staticmethod
    def forward(
        context: Any, anchor: Tensor, found: ByIds, places: Tensor, gradient: TableGradient
    ) -> Tensor:
        context.lookup = anchor.detach(), found.ids, places, gradient
        return found.rows.to(anchor).index_select(0, places.to(anchor.device))

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_place: Tensor) -> tuple[Tensor | None, ...]:
        anchor, ids, places, gradient = context.lookup
        sums = by_place.new_zeros(len(ids), by_place.shape[1], dtype=torch.float32)
        is_first = gradient.add(ByIds(ids, add_rows(sums, places, by_place)))
        # Autograd would add several into a plain tensor, which a hook could bound unnoticed.
        zero = AnchorGradient.of(torch.zeros_like(anchor), None) if is_first else None
        return zero, None, None, None
