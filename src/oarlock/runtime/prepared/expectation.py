"""What a script did with one kind of call is what the next call's program is captured for."""

from dataclasses import dataclass
from typing import Any

from oarlock.graph.capture.handover import Usage

#: After so many wrong guesses, each of which repeats forward, the calls run eagerly.
_MOST_MISSES = 3


@dataclass
class Expectation:
    usage: Usage
    #: If no program suits what the script does, this says why.
    obstacle: str | None = None
    _misses: int = 0

    def correct(self, **changes: Any) -> None:
        if (usage := self.usage._replace(**changes)) == self.usage:
            return  # Another call of the same step has taught this.
        self.usage, self._misses = usage, self._misses + 1
        if self._misses > _MOST_MISSES:
            self.obstacle = "The loss uses now some of its outputs, and now others"
