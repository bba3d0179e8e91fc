"""A work queue runs blocking jobs in the order in which they were submitted."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from oarlock.base.threads import start_thread
from oarlock.comm.task import PendingTask


class BackgroundThread:
    """This thread starts on first use, and runs `work` once after each `wake`.

    It is a daemon, unlike an executor's, so that work stuck on a peer cannot block the exit.
    """

    def __init__(self, work: Callable[[], None], prepare: Callable[[], None] | None = None) -> None:
        self._wakeups: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._started = threading.Lock()
        self._work = work
        if prepare:
            self._wakeups.put(prepare)

    def wake(self) -> None:
        self._wakeups.put(self._work)
        if self._started.acquire(blocking=False):
            self._thread = start_thread(
                "oarlock work queue", self._serve, stop=lambda: self.stop(0), seconds_to_stop=1
            )

    def stop(self, seconds: float) -> bool:
        """Let the thread finish its queued work and end. Return whether it ends in `seconds`."""
        self._wakeups.put(None)
        if self._thread is None or self._thread is threading.current_thread():
            return True
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while work := self._wakeups.get():
            work()


class WorkQueue:
    """Whichever thread holds the queue's `lock` runs its jobs, oldest first."""

    def __init__(self, prepare_thread: Callable[[], None] | None = None) -> None:
        # The lock is re-entrant, because a future's callback may make another call.
        self.lock = threading.RLock()
        self.queued: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self.background = BackgroundThread(self._drain_locked, prepare_thread)

    def submit(self, job: Callable[[], None]) -> PendingTask:
        future: Future[None] = Future()
        self.queued.append((job, future))
        self.background.wake()
        return PendingTask(future, self._run_up_to)

    def drain(self) -> None:
        """Run all queued jobs. The caller must hold `lock`."""
        while self.queued:
            self._run_next()

    def _drain_locked(self) -> None:
        with self.lock:
            self.drain()

    def _run_up_to(self, future: Future[Any]) -> None:
        if self.lock.acquire(blocking=False):
            try:
                while self.queued and not future.done():
                    self._run_next()
            finally:
                self.lock.release()

    def _run_next(self) -> None:
        job, future = self.queued.popleft()
        try:
            job()
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            future.set_result(None)
