"""The policy decides when a step that has no valid program is worth a capture.

A capture takes as long as dozens of steps, and an eager step not much longer than one. So a step is
captured only once its like has come again, and ever more rarely. Steps are counted and never timed,
so that a seeded run repeats.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from oarlock.graph.guards.check import have_settled
from oarlock.runtime.step.call import Shapes

#: A miss has recurred if one like it happened at most this many steps ago.
_RECENT_STEPS = 8
#: After so many captures, each waits for twice as many misses as the one before, up to a bound.
_FREE_CAPTURES, _MOST_MISSES = 4, 256
#: Each failure multiplies the wait by this. A message that is logged once fails only the first.
_BACKOFF = 8


class Miss(NamedTuple):
    kind: Hashable
    shapes: Shapes
    #: This is what `Guards.observed` returned.
    values: Sequence[Any]


class CapturePolicy:
    """Each mode has a policy, which counts its steps, misses and captures."""

    def __init__(self) -> None:
        self.steps = 0
        #: It becomes false once the step has turned out to need fixed sizes.
        self.generalises = True
        self._recent: deque[tuple[int, Miss]] = deque(maxlen=_RECENT_STEPS)
        self._captures = self._failures = 0
        self._misses_to_wait = 0
        self._hopeless: set[Hashable] = set()

    def wants_capture(self, miss: Miss, is_urgent: bool) -> bool:
        """Note a miss and decide on it. It `is_urgent` if an eager step might not fit in memory."""
        has_come_again = any(self._is_like(miss, *each) for each in self._recent)
        self._recent.append((self.steps, miss))
        self._misses_to_wait -= 1
        if self._misses_to_wait > 0 or miss.kind in self._hopeless:
            return False
        return has_come_again or self._captures < (_FREE_CAPTURES if is_urgent else 1)

    @property
    def never_settles(self) -> bool:
        """It is true if Python values have changed at each of several steps in a row."""
        if len(self._recent) < _RECENT_STEPS or self._recent[0][0] + _RECENT_STEPS <= self.steps:
            return False
        *earlier, last = (miss for _, miss in self._recent)
        return not any(x.kind == last.kind and have_settled(x.values, last.values) for x in earlier)

    def has_captured(self, miss: Miss) -> None:
        """Note a capture. `miss` has the values as the new program's guards observe them."""
        self._recent.append((self.steps, miss))
        self._captures += 1
        self._misses_to_wait = min(2 ** max(self._captures - _FREE_CAPTURES, 0), _MOST_MISSES)

    def has_failed(self, kind: Hashable, is_for_good: bool) -> None:
        self._misses_to_wait = _BACKOFF**self._failures
        self._failures += 1
        if is_for_good:
            self._hopeless.add(kind)

    def _is_like(self, miss: Miss, step: int, earlier: Miss) -> bool:
        return (
            self.steps - step <= _RECENT_STEPS
            and miss.kind == earlier.kind
            and (self.generalises or miss.shapes == earlier.shapes)
            and have_settled(earlier.values, miss.values)
        )
