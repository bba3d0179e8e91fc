"""How many samples each rank got of a batch, and which batches await their forward."""

import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

from oarlock.comm import world
from oarlock.comm.group import Group

_MOST_WAITING = 1024
_serials = itertools.count()
_dealers = weakref.WeakSet["Dealer"]()
#: Stored batches may outlive their loader.
_last_with_stored = weakref.WeakKeyDictionary[Group, "Dealer"]()


@dataclass(frozen=True)
class Deal:
    """Two are equal if they call for the same weights."""

    #: This rank's samples.
    own: int
    #: Every rank's; None where each rank reads files of its own, and has not been told.
    counts: tuple[int, ...] | None
    serial: int = field(default_factory=lambda: next(_serials), compare=False)

    @property
    def is_even(self) -> bool:
        return self.counts is not None and len(set(self.counts)) == 1 and self.own > 0

    @classmethod
    def of_all(cls, deals: Sequence[Self]) -> Self:
        """That of these batches, concatenated."""
        known = [each.counts for each in deals if each.counts is not None]
        counts = tuple(map(sum, zip(*known, strict=True))) if len(known) == len(deals) else None
        return cls(sum(each.own for each in deals), counts, max(each.serial for each in deals))


#: A batch that the script has dealt by itself, whose plain mean it wants.
_BY_SCRIPT = Deal(1, (1,))


class Dealer:
    """A loader's or a dataset's batches, for a forward whose inputs do not say which it runs."""

    def __init__(self) -> None:
        self._waiting: deque[Deal] = deque(maxlen=_MOST_WAITING)
        self._running: Deal | None = None
        self._is_over = False

    def begin(self) -> None:
        self._waiting.clear()
        self._running, self._is_over = None, False
        _dealers.add(self)

    def note(self, deal: Deal) -> None:
        if torch.is_grad_enabled():
            self._waiting.append(deal)

    def end(self, has_tensors: bool) -> None:
        """Batches that a script has stored are recognised by their tensors, if they have any."""
        self._running, self._is_over = None, True
        if has_tensors:
            self._waiting.clear()
        elif self._waiting and world.is_initialized():
            _last_with_stored[world.default_group()] = self

    def _claim(self, deal: Deal) -> None:
        # A copy, as a thread that reads ahead may be adding to it.
        if any(each.serial == deal.serial for each in self._waiting.copy()):
            while self._waiting.popleft().serial != deal.serial:
                pass
            self._running = deal if torch.is_grad_enabled() and not self._is_over else None

    def _candidates(self) -> list[Deal]:
        return [*self._waiting] or ([self._running] if self._running else [])


def claim(deal: Deal) -> None:
    """A forward has run this batch, so none will run those that its dealer yielded before."""
    for each in list(_dealers):
        each._claim(deal)


def candidates() -> tuple[Deal, ...]:
    """The batches that a forward may be running: the oldest of each that call for one weight."""
    dealers = list(_dealers)
    under_way = [x for each in dealers if not each._is_over for x in each._candidates()]
    found = under_way or [x for each in dealers for x in each._candidates()]
    distinct = tuple(dict.fromkeys(sorted(found, key=lambda each: each.serial)))
    return (*distinct, _BY_SCRIPT) if found and not under_way else distinct
