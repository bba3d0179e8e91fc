"""Transports say here when they make the caller wait, for a step's statistics and the profiler."""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from oarlock.base._torch import in_backward, is_profiling
from oarlock.base.profiling import profiled

#: Events are resolved at the end of a step, and otherwise once there are so many.
_MOST_EVENTS = 4096
_UNSEEN = contextlib.nullcontext()


class Reading(NamedTuple):
    """So many seconds have passed on a clock, and its device has waited for so many of them."""

    seconds: float
    waited: float


class WaitClock:
    """A clock adds up the time in which the thread that runs the steps waits for communication."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.thread = device, threading.get_ident()
        self._waited = self._since = 0.0

    @staticmethod
    def of(device: torch.device) -> "WaitClock":
        """Return this process's clock. Waits are timed for as long as someone keeps it."""
        global _current
        if (clock := _current()) is None or clock.device != device:
            clock = (_GpuClock if device.type == "cuda" else WaitClock)(device)
            _current = weakref.ref(clock)
        return clock

    def read(self, then: Callable[[Reading], None]) -> None:
        """Pass on the reading of the moment at which the device has done all it was given."""
        then(Reading(time.perf_counter(), self._waited))

    def catch_up(self) -> None:
        """Pass on the readings that have become known. It never waits."""

    def begin_wait(self) -> None:
        self._since = time.perf_counter()

    def end_wait(self) -> None:
        self._waited += time.perf_counter() - self._since


class _GpuClock(WaitClock):
    """The host runs ahead of a GPU, so this clock puts events into the stream, and reads them late.

    The two events around a wait are as far apart as the stream stood still, whether NCCL held it up
    or the host, which waited, had left it without work.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        #: Each event says whether it ends a wait, and who wants its reading.
        self._events = collections.deque[tuple[Any, bool, Callable[[Reading], None] | None]]()
        self._last: Any = None
        self._seconds = 0.0

    def read(self, then: Callable[[Reading], None]) -> None:
        self._record(False, then)
        self.catch_up()

    def catch_up(self) -> None:
        while self._events and self._events[0][0].query():
            event, ends_wait, then = self._events.popleft()
            passed = 0.0 if self._last is None else max(self._last.elapsed_time(event), 0) / 1e3
            self._last, self._seconds = event, self._seconds + passed
            self._waited += passed * ends_wait
            if then:
                then(Reading(self._seconds, self._waited))

    def begin_wait(self) -> None:
        self._record(False, None)

    def end_wait(self) -> None:
        self._record(True, None)

    def _record(self, ends_wait: bool, then: Callable[[Reading], None] | None) -> None:
        if torch.cuda.is_current_stream_capturing():  # the event would be part of a CUDA graph
            return
        (event := torch.cuda.Event(enable_timing=True)).record(
            torch.cuda.current_stream(self.device)
        )
        self._events.append((event, ends_wait, then))
        if len(self._events) > _MOST_EVENTS:
            self.catch_up()


class _Wait:
    #: This has the threads that are in a wait. A transport may pass a call on to another.
    threads: set[int] = set()  # noqa: RUF012

    def __init__(self, call: str, clock: WaitClock | None) -> None:
        self._range, self._clock = profiled(call.partition("(")[0]), clock

    def __enter__(self) -> None:
        self._range.__enter__()
        if self._clock:
            self._clock.begin_wait()
        self.threads.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self.threads.discard(threading.get_ident())
        if self._clock:
            self._clock.end_wait()
        self._range.__exit__(None, None, None)


def waiting_in(call: str) -> contextlib.AbstractContextManager[None]:
    """Return the context for the time in which a call, given by its text, holds its caller up."""
    clock, thread = _current(), threading.get_ident()
    # A GPU's backward has a thread of its own. Any other works beside the step, as a loader's does.
    if clock and clock.thread != thread and not in_backward():
        clock = None
    is_seen = (clock or is_profiling()) and thread not in _Wait.threads
    return _Wait(call, clock) if is_seen else _UNSEEN


_current: Callable[[], WaitClock | None] = lambda: None  # noqa: E731
