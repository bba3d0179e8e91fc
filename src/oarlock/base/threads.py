"""Background threads are told to stop, and briefly awaited, before the interpreter shuts down.

Python ends a daemon thread at the moment when it next asks for the GIL. If the thread is then
inside PyTorch, even just to free a tensor, C++ aborts the whole process, and a job that succeeded
counts as failed. An ordinary thread would be safe, but one that is stuck would block the exit.
A thread that cannot be stopped, such as one that waits for a frozen peer, is parked if it wakes.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable

from oarlock.base.termination import park_terminating_threads


class _StoppableThread(threading.Thread):
    def __init__(
        self, name: str, run: Callable[[], object], stop: Callable[[], object], seconds: float
    ) -> None:
        super().__init__(target=run, name=name, daemon=True)
        self.stop, self.seconds_to_stop = stop, seconds

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.stop = lambda: None  # which releases whatever the callback refers to


#: `threading.enumerate` would not do: it drops a thread before its thread-local values are freed.
_threads: set[_StoppableThread] = set()
os.register_at_fork(after_in_child=_threads.clear)


def start_thread(
    name: str, run: Callable[[], object], *, stop: Callable[[], object], seconds_to_stop: float = 5
) -> threading.Thread:
    """Call `run` in a daemon thread. If it is still running at exit, `stop` asks it to return."""
    _threads.difference_update([each for each in _threads.copy() if not each.is_alive()])
    thread = _StoppableThread(name, run, stop, seconds_to_stop)
    thread.start()
    _threads.add(thread)
    return thread


@atexit.register
def _stop_all() -> None:
    threads = _threads.copy()
    for thread in threads:
        thread.stop()
    start = time.monotonic()
    for thread in threads:
        thread.join(max(start + thread.seconds_to_stop - time.monotonic(), 0))
    if any(each.is_alive() for each in threads):
        park_terminating_threads()
