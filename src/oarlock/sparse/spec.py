"""A table's spec is all that a server needs to make the table."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from numbers import Integral, Real
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.sparse.entries import AdmissionPolicy, entry_called
from oarlock.sparse.ids import uniforms

#: This is `("uniform", low, high)`, or `"normal"` or `"truncated"` with a mean and a deviation.
Init = tuple[str, float, float]
DEFAULT_INIT: Init = ("uniform", -0.01, 0.01)
#: This fraction of a normal distribution lies more than two deviations below its mean.
_TAIL = NormalDist().cdf(-2)


@dataclass(frozen=True)
class TableSpec:
    name: str
    width: int
    init: Init = DEFAULT_INIT
    seed: int = 0
    entry: AdmissionPolicy | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.width, Integral) or self.width < 1:
            raise ArgumentError(f"A row's width is an int from 1 up, not {self.width!r}.")
        if not isinstance(self.seed, Integral):
            raise ArgumentTypeError(f"A seed is an integer, not {self.seed!r}.")
        if not isinstance(self.entry, AdmissionPolicy | None):
            raise ArgumentTypeError(
                "An entry is a CountFilterEntry, a ProbabilityEntry or a ShowClickEntry, not "
                f"{self.entry!r}."
            )
        match self.init:
            case ("uniform" | "normal" | "truncated", Real(), Real()):
                return
        raise ArgumentError(
            'init is ("uniform", low, high), ("normal", mean, deviation) or ("truncated", mean, '
            f"deviation), not {self.init!r}."
        )

    def first_values(self, ids: Tensor) -> Tensor:
        (law, first, second), draws = self.init, uniforms(ids, self.seed, self.width)
        if law == "uniform":
            return draws.mul_(second - first).add_(first)
        if law == "truncated":
            draws.mul_(1 - 2 * _TAIL).add_(_TAIL)
        return torch.special.ndtri(draws).mul_(second).add_(first)  # type: ignore[no-any-return]

    def as_plain(self) -> dict[str, Any]:
        """Return the spec as plain data, for a program's operators, which may be saved."""
        entry = self.entry and (type(self.entry).__name__, *astuple(self.entry))
        return vars(self) | {"entry": entry}

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> "TableSpec":
        entry = plain["entry"] and entry_called(*plain["entry"])
        return TableSpec(plain["name"], plain["width"], tuple(plain["init"]), plain["seed"], entry)
