"""An entry decides which ids get a row.

Until then an id reads as zeros, and its gradient is dropped.
"""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from numbers import Integral
from typing import Any, ClassVar

from torch import Tensor

from oarlock.base.errors import ArgumentError, unknown_name

#: Counts are float32, which is exact up to this number.
_MOST_COUNT = 2**24


def score_of(counts: Tensor) -> Tensor:
    """Return Paddle's score, for rows that begin with shows and clicks."""
    return 0.1 * (counts[:, 0] - counts[:, 1]) + counts[:, 1]


@dataclass(frozen=True)
class AdmissionPolicy(ABC):
    _word: ClassVar[str]

    @abstractmethod
    def chance(self, counts: Tensor) -> Tensor:
        """Return the chance that each id is admitted, given its shows and clicks."""

    def _to_attr(self) -> str:
        return ":".join([self._word, *map(str, astuple(self))])


@dataclass(frozen=True)
class CountFilterEntry(AdmissionPolicy):
    """This entry admits an id in the training lookup that brings its count to `count_filter`."""

    count_filter: int
    _word = "count_filter_entry"

    def __post_init__(self) -> None:
        if not isinstance(count := self.count_filter, Integral) or not 0 <= count <= _MOST_COUNT:
            raise ArgumentError(f"count_filter is an int from 0 to {_MOST_COUNT}, not {count!r}.")

    def chance(self, counts: Tensor) -> Tensor:
        return (counts[:, 0] >= self.count_filter).float()


@dataclass(frozen=True)
class ProbabilityEntry(AdmissionPolicy):
    """This entry admits an id with this chance, each time that it occurs in training.

    Paddle's tables admit with the opposite chance, `1 - probability`.
    """

    probability: float
    _word = "probability_entry"

    def __post_init__(self) -> None:
        if not isinstance(chance := self.probability, float) or not 0 < chance < 1:
            raise ArgumentError(f"probability is a float between 0 and 1, not {chance!r}.")

    def chance(self, counts: Tensor) -> Tensor:
        return 1 - (1 - self.probability) ** counts[:, 0].double()


@dataclass(frozen=True)
class ShowClickEntry(AdmissionPolicy):
    """This entry sums shows and clicks by id, and admits with the chance `0.1 * (show - click) +
    click`.

    The names are those of a program's variables, or of keywords of the module's `forward`.
    """

    show_name: str
    click_name: str
    _word = "show_click_entry"

    def __post_init__(self) -> None:
        if not all(isinstance(each, str) for each in astuple(self)):
            raise ArgumentError(f"show_name and click_name must be text, not {astuple(self)}.")

    def chance(self, counts: Tensor) -> Tensor:
        return score_of(counts)


def entry_called(kind: str, *arguments: Any) -> AdmissionPolicy:
    kinds = {each.__name__: each for each in (CountFilterEntry, ProbabilityEntry, ShowClickEntry)}
    if kind not in kinds:
        raise unknown_name("entry", kind, kinds)
    return kinds[kind](*arguments)
