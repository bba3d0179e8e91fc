"""Rows change by SGD, Adagrad or Adam when a step has touched them, and by shrinks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, optim

from oarlock.base.errors import ArgumentError, UsageError

_KINDS: dict[type, Any] = {optim.SGD: "sgd", optim.Adagrad: "adagrad", optim.Adam: "adam"}
_UNSUPPORTED = ("momentum", "lr_decay", "amsgrad")


@dataclass(frozen=True)
class Shrink:
    threshold: float
    max_age: int
    decay: float

    def __post_init__(self) -> None:
        if math.isnan(self.threshold) or not (self.max_age >= 0 and 0 <= self.decay <= 1):
            raise ArgumentError(f"max_age must be 0 or more, and decay from 0 to 1: {self}")


@dataclass(frozen=True)
class RowUpdateRule:
    """A rule holds an optimizer's settings for a table. Each row counts its own steps."""

    kind: Literal["sgd", "adagrad", "adam"]
    rate: float
    epsilon: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    first_sum: float = 0.0
    #: In this order: the gradient is scaled and bounded, `l2` of the row is added to it, and the
    #: row loses `rate * decay` of itself.
    scale: float = 1.0
    bounds: tuple[float, float] | None = None
    l2: float = 0.0
    decay: float = 0.0

    @staticmethod
    def of(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> "RowUpdateRule":
        kind = next((x for known, x in _KINDS.items() if isinstance(optimizer, known)), None)
        if kind is None or (odd := [each for each in _UNSUPPORTED if group.get(each)]):
            what = type(optimizer).__name__ + (f" with {odd[0]}" if kind else "")
            raise UsageError(
                f"{what} cannot train a SparseEmbedding. Give its parameters() to a plain SGD, "
                "Adagrad, Adam or AdamW of their own."
            )
        decay = "decay" if group.get("decoupled_weight_decay") else "l2"
        first, second = map(float, group.get("betas", (0, 0)))
        return RowUpdateRule(
            kind,
            float(group["lr"]),
            group.get("eps", 0.0),
            (first, second),
            group.get("initial_accumulator_value", 0.0),
            -1.0 if group.get("maximize") else 1.0,
            **{decay: group.get("weight_decay", 0.0)},
        )

    def times(self, learning_rate: float) -> "RowUpdateRule":
        return replace(self, rate=self.rate * learning_rate)

    def scaled(self, by: float) -> "RowUpdateRule":
        return replace(self, scale=self.scale * by)

    @property
    def is_plain_sgd(self) -> bool:
        return self.kind == "sgd" and not (self.bounds or self.l2 or self.decay)

    def state_width(self, width: int) -> int:
        return {"sgd": 0, "adagrad": width, "adam": 2 * width + 1}[self.kind]

    def descent(self, values: Tensor, gradient: Tensor, state: Tensor) -> Tensor:
        """Update the state, which starts at 0, and return the step.

        The rows lose `rate` times this.
        """
        gradient = gradient * self.scale if self.scale != 1 else gradient
        gradient = gradient.clamp(*self.bounds) if self.bounds else gradient
        gradient = gradient.add(values, alpha=self.l2) if self.l2 else gradient
        if self.kind == "adagrad":
            sums = state.addcmul_(gradient, gradient) + self.first_sum
            gradient = gradient / sums.sqrt_().add_(self.epsilon)
        elif self.kind == "adam":
            mean, square, steps = state.split([values.shape[1], values.shape[1], 1], 1)
            first, second = (1 - torch.pow(beta, steps + 1.0) for beta in self.betas)
            steps.add_(1)
            mean.lerp_(gradient, 1 - self.betas[0])
            square.lerp_(gradient.square(), 1 - self.betas[1])
            gradient = (mean / first).div_((square / second).sqrt_().add_(self.epsilon))
        return gradient.add(values, alpha=self.decay) if self.decay else gradient
