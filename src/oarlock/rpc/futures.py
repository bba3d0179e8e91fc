"""Calls in the background."""

import contextlib
import threading
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any

#: Further calls wait for their turn, or for someone to wait for them.
_MOST_THREADS = 128


class Future:
    """What `rpc_async` returns."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: list[Callable[[], Any]] = [call]
        self._outcome: futures.Future[Any] = futures.Future()

    def wait(self) -> Any:
        """The call's result. It raises as `rpc_sync` does."""
        self._run()  # or calls that wait for calls could hold all the threads
        return self._outcome.result()

    def _run(self) -> None:
        try:
            call = self._call.pop()
        except IndexError:
            return
        try:
            self._outcome.set_result(call())
        except BaseException as error:
            self._outcome.set_exception(error)


class Callers:
    """Its threads are daemons, unlike an executor's, so a stuck call cannot block the exit."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Future | None] = SimpleQueue()
        self._lock, self._threads, self._open = threading.Lock(), 0, set[Future]()

    def start(self, call: Callable[[], Any]) -> Future:
        with self._lock:
            self._open.add(future := Future(call))
            if self._threads < min(len(self._open), _MOST_THREADS):
                self._threads += 1
                threading.Thread(target=self._serve, name="oarlock rpc", daemon=True).start()
        self._queue.put(future)
        return future

    def finish(self) -> None:
        """Waits for the calls so far. Their errors stay with their futures."""
        with self._lock:
            unfinished = list(self._open)
        for future in unfinished:
            with contextlib.suppress(Exception):
                future.wait()

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    def _serve(self) -> None:
        while future := self._queue.get():
            future._run()
            future._outcome.add_done_callback(lambda _, done=future: self._open.discard(done))  # type: ignore[misc]
            del future
