"""Background threads are told to stop, and briefly awaited, before the interpreter shuts down.

Python ends a daemon thread at the moment when it next asks for the GIL. If the thread is then
inside PyTorch, even just to free a tensor, C++ aborts the whole process, and a job that succeeded
counts as failed. An ordinary thread would be safe, but one that is stuck would block the exit.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable

_SECONDS_TO_STOP = 5.0


class _StoppableThread(threading.Thread):
    def __init__(self, name: str, run: Callable[[], object], stop: Callable[[], object]) -> None:
        super().__init__(target=run, name=name, daemon=True)
        self.stop = stop

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.stop = lambda: None  # which releases whatever the callback refers to


#: `threading.enumerate` would not do: it drops a thread before its thread-local values are freed.
_threads: set[_StoppableThread] = set()
os.register_at_fork(after_in_child=_threads.clear)


def start_thread(name: str, run: Callable[[], object], *, stop: Callable[[], object]) -> None:
    """Call `run` in a daemon thread. If it is still running at exit, `stop` asks it to return."""
    _threads.difference_update([each for each in _threads.copy() if not each.is_alive()])
    thread = _StoppableThread(name, run, stop)
    thread.start()
    _threads.add(thread)


@atexit.register
def _stop_all() -> None:
    threads = _threads.copy()
    for thread in threads:
        thread.stop()
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
