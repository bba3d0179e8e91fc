"""All ranks follow the order in which the first rank draws an epoch's indices."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from oarlock.parallel.loader.agreement import check_same_indices
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.randomness import Randomness

# A sampler may be endless.
_MOST_INDICES_COMPARED = 2**21


class SampleOrder:
    def __init__(
        self, batches: Iterator[Any], randomness: Randomness, comm: Communicator, at_a_time: int
    ) -> None:
        # A sampler that is its own iterator would start again whenever `islice` calls `iter` on it.
        self._batches: Iterator[Any] = map(next, itertools.repeat(batches))
        self._randomness, self._comm = randomness, comm
        self._at_a_time = at_a_time
        self._follows_first = self._has_ended = False
        #: These batches have been drawn and agreed on, but not yet taken.
        self.coming: deque[list[Any]] = deque()

    def fill(self, count: int) -> None:
        """Draw until `count` batches are waiting or the sampler ends. All ranks call it alike."""
        while len(self.coming) < count and not self._has_ended:
            drawn = self._agreed()
            self._has_ended = len(drawn) < self._at_a_time
            self.coming += drawn

    def _agreed(self) -> list[list[Any]]:
        drawn: list[list[Any]] = []

        def draw() -> str:
            with self._randomness.in_force():
                drawn.extend(map(list, itertools.islice(self._batches, self._at_a_time)))
            return digest(drawn)

        if len(set(self._comm.each(draw))) == 1:
            return drawn
        if not self._follows_first:
            indices = itertools.chain.from_iterable(drawn + self._look_ahead())
            keys = [each if isinstance(each, int) else digest(each) for each in indices]
            check_same_indices(self._comm, keys)
            self._follows_first = True
        return self._comm.first(drawn)

    def _look_ahead(self) -> list[list[Any]]:
        ahead, count = [], 0
        with self._randomness.in_force():
            for batch in map(list, self._batches):
                ahead.append(batch)
                if (count := count + len(batch) + 1) > _MOST_INDICES_COMPARED:
                    break
        self._batches = itertools.chain(ahead, self._batches)
        return ahead
