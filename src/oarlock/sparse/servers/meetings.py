"""The calls that trainers make together, as one server sees them.

A trainer that has run out of data waits at a barrier, or leaves. Steps then go on without it.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from oarlock.base import environment
from oarlock.base.errors import (
    ArgumentError,
    CollectiveMismatchError,
    CollectiveTimeoutError,
    RankLostError,
    name_ranks,
)
from oarlock.base.jobdir import JobDir

_SECONDS_BETWEEN_LOOKS = 0.1
#: From the offers, by trainer and in order, to what each of them gets.
Combine = Callable[[dict[int, Any]], Any]


@dataclass
class _Meeting:
    calls: dict[int, str] = field(default_factory=dict)
    offers: dict[int, Any] = field(default_factory=dict)
    combine: Combine = dict
    is_over: bool = False
    result: Any = None


class Meetings:
    def __init__(self, trainers: int) -> None:
        #: Those that have not said goodbye, and of these the ones that have ended.
        self._members, self._lost = set(range(trainers)), set[int]()
        self._joined: set[int] = set()
        self._step, self._barrier = _Meeting(), _Meeting()
        self._changed, self._job = threading.Condition(), JobDir.current()
        self._failure: Exception | None = None

    def join(self, trainer: int) -> None:
        with self._changed:
            if trainer in self._joined:
                raise ArgumentError(f"Trainer {trainer} has joined already. Each needs its own id.")
            self._joined.add(trainer)

    def leave(self, trainer: int) -> None:
        with self._changed:
            self._members.discard(trainer)
            self._advance()

    def hang_up(self, trainer: int) -> None:
        with self._changed:
            self._lost |= self._members & {trainer}
            self._changed.notify_all()

    def meet(
        self, trainer: int, call: str, offer: Any, combine: Combine, is_barrier: bool = False
    ) -> Any:
        deadline = time.monotonic() + environment.group_timeout().total_seconds()
        with self._changed:
            meeting = self._barrier if is_barrier else self._step
            meeting.calls[trainer], meeting.offers[trainer], meeting.combine = call, offer, combine
            self._advance()
            while not meeting.is_over:
                self._check(meeting, deadline)
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            return meeting.result

    def await_the_end(self) -> None:
        """Under a launcher, that tells who has died, and why."""
        with self._changed:
            while self._members - self._lost:
                if self._job and self._job.release_marker.exists():
                    return
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            if self._lost and not self._job:
                raise self._loss()

    def _advance(self) -> None:
        self._changed.notify_all()
        step, barrier = self._step, self._barrier
        if self._failure or self._members - step.calls.keys() - barrier.calls.keys():
            return
        meeting = step if step.calls else barrier
        try:
            _check_agreement(meeting.calls)
            if meeting.calls:
                meeting.result = meeting.combine(dict(sorted(meeting.offers.items())))
        except Exception as error:
            self._failure = error
            return
        meeting.is_over = True
        self._step, self._barrier = _Meeting(), barrier if meeting is step else _Meeting()

    def _check(self, meeting: _Meeting, deadline: float) -> None:
        if self._failure:
            raise self._failure
        if job := self._job:  # it may have ended before it joined
            self._lost |= {x for x in self._members - self._joined if job.exit_marker(x).exists()}
        if self._lost:
            raise self._loss()
        # A barrier lasts as long as the others have steps to take.
        if time.monotonic() > deadline and meeting is self._step:
            absent = self._members - meeting.calls.keys() - self._barrier.calls.keys()
            self._failure = CollectiveTimeoutError(
                f"{_named(absent).capitalize()} did not come to {min(meeting.calls.values())} "
                "within PADDLE_PG_TIMEOUT. A trainer with fewer batches than the others must call "
                "fleet.barrier_worker() after its last."
            )
            raise self._failure

    def _loss(self) -> RankLostError:
        who = _named(self._lost).capitalize()
        return RankLostError(f"{who} died, or ended without calling fleet.stop_worker().")


def _check_agreement(calls: dict[int, str]) -> None:
    callers = defaultdict(list)
    for trainer, call in sorted(calls.items()):
        callers[call].append(trainer)
    if len(callers) > 1:
        lines = (f"  {_named(trainers)}: {call}" for call, trainers in callers.items())
        raise CollectiveMismatchError("\n".join(["The trainers made different calls.", *lines]))


def _named(trainers: Iterable[int]) -> str:
    return name_ranks(trainers).replace("rank", "trainer")
