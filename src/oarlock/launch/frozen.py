"""Notices a rank that has frozen, so that the job can restart. A rank that is only slow has not."""

import contextlib
import time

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
        if time.monotonic() < self._looked_at + _SECONDS_BETWEEN_LOOKS:
            return None
        self._looked_at = time.monotonic()
        for rank, status in enumerate(self._job.statuses()):
            sign = self._sign_of_life(rank) if status is None else None
            last, looks = self._signs.get(rank, (None, 0))
            self._signs[rank] = sign, (looks := looks + 1 if sign and sign == last else 0)
            if looks * _SECONDS_BETWEEN_LOOKS >= self._seconds:
                beat = self._job.dir.beat(overall := self._job.site.ranks[rank])
                ailment = f"has been frozen for {self._seconds:g} s"
                return Failure(overall, None, "\n".join(beat.stack if beat else ()), ailment)
        return None

    def _sign_of_life(self, rank: int) -> object:
        """A call that holds the GIL stops the heartbeat, but uses the CPU. None if none is due."""
        import psutil  # late, as it is slow to load and seldom needed

        beat = self._job.dir.beat(self._job.site.ranks[rank])
        with contextlib.suppress(psutil.Error):
            if beat and not beat.farewell:
                return beat.time, round(sum(psutil.Process(beat.pid).cpu_times()[:2]))
            children = psutil.Process(self._job.keeper_pid(rank)).children()
            return any(each.status() == psutil.STATUS_STOPPED for each in children)
        return None
