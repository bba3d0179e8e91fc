"""Notices a rank or a server that has frozen. One that is only slow has not."""

import contextlib
import math
import time

from oarlock.base.beats import Beat
from oarlock.base.flags import flag
from oarlock.launch.job import Failure, Job

_SECONDS_BETWEEN_LOOKS = 0.5
#: However short the flag is, a heartbeat may be this late.
_LEAST_SECONDS = 2.0


class FrozenRanks:
    def __init__(self, job: Job) -> None:
        self._job, self._seconds = job, max(flag("FLAGS_stall_seconds"), _LEAST_SECONDS)
        self._looked_at = time.monotonic()
        #: For each rank, its last sign of life and how many looks have found the same.
        self._signs: dict[int, tuple[object, int]] = {}

    def failure(self) -> Failure | None:
        """Each is told once, unless it thaws and freezes again."""
        if time.monotonic() < self._looked_at + _SECONDS_BETWEEN_LOOKS:
            return None
        self._looked_at = time.monotonic()
        for rank, status in enumerate(self._job.statuses()):
            sign = self._sign_of_life(rank) if status is None else None
            last, looks = self._signs.get(rank, (None, 0))
            self._signs[rank] = sign, (looks := looks + 1 if sign and sign == last else 0)
            if looks == math.ceil(self._seconds / _SECONDS_BETWEEN_LOOKS):
                stack = "\n".join(beat.stack if (beat := self._beat(rank)) else ())
                ailment = f"has been frozen for {self._seconds:g} s"
                return Failure(self._job.site.seats[rank], None, stack, ailment)
        return None

    def _beat(self, rank: int) -> Beat | None:
        """A server has none, and may well be idle, so it counts as frozen only while stopped."""
        seat = self._job.site.seats[rank]
        return None if seat.is_server else self._job.dir.beat(seat.number)

    def _sign_of_life(self, rank: int) -> object:
        """A call that holds the GIL stops the heartbeat, but uses the CPU. None if none is due."""
        import psutil  # late, as it is slow to load and seldom needed

        beat = self._beat(rank)
        if beat is None or beat.farewell:
            return is_stopped(self._job.keeper_pid(rank))
        with contextlib.suppress(psutil.Error):
            return beat.time, round(sum(psutil.Process(beat.pid).cpu_times()[:2]))
        return None


def is_stopped(keeper_pid: int) -> bool:
    """Whether a signal has stopped the process that this keeper keeps."""
    import psutil  # late, as it is slow to load and seldom needed

    with contextlib.suppress(psutil.Error):
        children = psutil.Process(keeper_pid).children()
        return any(each.status() == psutil.STATUS_STOPPED for each in children)
    return False
