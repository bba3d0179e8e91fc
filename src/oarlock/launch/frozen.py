"""This module detects a rank, GPU or server that has frozen, as opposed to one that is slow."""

import contextlib
import math
import time

from oarlock.base.flags import flag
from oarlock.base.heartbeat import Heartbeat
from oarlock.launch.job import Job, ProcessFailure

_POLL_SECONDS = 0.5
#: However short the flag is, a heartbeat may be this late.
_LEAST_SECONDS = 2.0
_HUNG_GPU = "hung GPU"


class FreezeDetector:
    """A detector polls the heartbeats and CPU times of a job's processes."""

    def __init__(self, job: Job) -> None:
        self._job, self._seconds = job, max(flag("FLAGS_stall_seconds"), _LEAST_SECONDS)
        self._polled_at = time.monotonic()
        #: This holds each rank's last sign of life, and how many polls have found it unchanged.
        self._signs: dict[int, tuple[object, int]] = {}

    def failure(self) -> ProcessFailure | None:
        """Return a process that has frozen. Each is reported once, unless it freezes again."""
        if time.monotonic() < self._polled_at + _POLL_SECONDS:
            return None
        self._polled_at = time.monotonic()
        for rank, status in enumerate(self._job.statuses()):
            heartbeat = self._heartbeat(rank)
            sign = self._sign_of_life(rank, heartbeat) if status is None else None
            last, polls = self._signs.get(rank, (None, 0))
            self._signs[rank] = sign, (polls := polls + 1 if sign and sign == last else 0)
            if sign == _HUNG_GPU != last:
                condition = f"has a GPU that has finished no work for {self._seconds:g} s"
            elif polls == math.ceil(self._seconds / _POLL_SECONDS) and sign != _HUNG_GPU:
                condition = f"has been frozen for {self._seconds:g} s"
            else:
                continue
            stack = "\n".join(heartbeat.stack if heartbeat else ())
            return ProcessFailure(self._job.topology.process_ids[rank], None, stack, condition)
        return None

    def _heartbeat(self, rank: int) -> Heartbeat | None:
        """Return a rank's heartbeat.

        A server has none and may well be idle, so it counts as frozen only while it is stopped.
        """
        process_id = self._job.topology.process_ids[rank]
        return None if process_id.is_server else self._job.dir.heartbeat(process_id.number)

    def _sign_of_life(self, rank: int, heartbeat: Heartbeat | None) -> object:
        """Return a value that changes while the process lives, or a false one if none is expected.

        It includes CPU time, because a call that holds the GIL stops the heartbeat.
        """
        import psutil  # psutil is slow to load and seldom needed

        if heartbeat is None or heartbeat.exit_reason:
            return is_stopped(self._job.supervisor_pid(rank))
        if heartbeat.has_hung_gpu:
            return _HUNG_GPU
        with contextlib.suppress(psutil.Error):
            return heartbeat.time, round(sum(psutil.Process(heartbeat.pid).cpu_times()[:2]))
        return None


def is_stopped(supervisor_pid: int) -> bool:
    """Return whether a signal has stopped this supervisor's child."""
    import psutil  # psutil is slow to load and seldom needed

    with contextlib.suppress(psutil.Error):
        children = psutil.Process(supervisor_pid).children()
        return any(each.status() == psutil.STATUS_STOPPED for each in children)
    return False
