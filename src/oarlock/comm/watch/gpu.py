"""A rank whose GPU hangs still sends heartbeats and uses CPU time, so it needs a test of its own.

A healthy GPU stands still too, while it waits in a collective for a rank that is slow. A GPU is
therefore hung only if no rank is left that could release it.
"""

import threading
import time
from collections.abc import Callable, Mapping

import torch

from oarlock.base.heartbeat import Heartbeat
from oarlock.base.threads import start_thread
from oarlock.comm.watch.stalls import missing_from


class GpuMonitor:
    """A monitor times how long a GPU takes to finish the work that it has been given."""

    def __init__(self, wait_for_gpu: Callable[[], object]) -> None:
        self._wait_for_gpu = wait_for_gpu
        self._waiter: threading.Thread | None = None
        self._position: object = None
        self._moved_at = self._asked_at = time.monotonic()

    @staticmethod
    def of_this_rank() -> "GpuMonitor | None":
        if not torch.cuda.is_initialized():
            return None
        stream = torch.cuda.default_stream()
        return GpuMonitor(lambda: stream.record_event().synchronize())

    def stuck_seconds(self, heartbeat: Heartbeat, quiet_seconds: float) -> float:
        """Return for how long neither the script nor the GPU has moved.

        The GPU is left alone until the script has stood still for `quiet_seconds`, since a call
        from another thread would spoil the capture of a CUDA graph.
        """
        now = time.monotonic()
        if (position := (heartbeat.stack, heartbeat.digests)) != self._position:
            self._position, self._moved_at = position, now
        if self._waiter and self._waiter.is_alive():
            return now - max(self._asked_at, self._moved_at)
        if now - max(self._asked_at, self._moved_at) > quiet_seconds:
            # Even recording an event blocks, once a hung GPU's queue is full.
            self._asked_at = now
            self._waiter = start_thread(
                "oarlock GPU monitor", self._wait_for_gpu, stop=lambda: None, seconds_to_stop=0
            )
        return 0.0


def is_deadlocked(heartbeats: Mapping[int, Heartbeat], size: int, seconds: float) -> bool:
    """Tell whether every rank has waited that long for its GPU or for a peer, or has left."""
    return len(heartbeats) == size and all(
        each.exit_reason
        or each.gpu_seconds > seconds
        or any(x.seconds > seconds and missing_from(x, heartbeats) for x in each.pending)
        for each in heartbeats.values()
    )
