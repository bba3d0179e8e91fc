"""Asynchronous calls run in a pool of threads, and each gives its result to a future."""

import threading
import traceback
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any

from oarlock.base.errors import RemoteError
from oarlock.base.threads import start_thread
from oarlock.comm.watch.process import UNAWAITED_ERRORS

#: Further calls wait for their turn, or for someone to wait for them.
_MOST_THREADS = 128


class Future:
    """`rpc_async` returns a future, which stands for a call that may still be running."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: list[Callable[[], Any]] = [call]
        self._outcome: futures.Future[Any] = futures.Future()

    def wait(self) -> Any:
        """Wait for the call, and return its result. This raises what `rpc_sync` would."""
        self._finish()
        UNAWAITED_ERRORS.pop(self, None)
        return self._outcome.result()

    def _finish(self) -> None:
        self._run()  # or calls that wait for calls could hold all the threads
        self._outcome.exception()

    def _run(self) -> None:
        try:
            call = self._call.pop()
        except IndexError:
            return
        try:
            self._outcome.set_result(call())
        except BaseException as error:
            UNAWAITED_ERRORS[self] = RemoteError("".join(traceback.format_exception_only(error)))
            self._outcome.set_exception(error)


class CallerPool:
    """These threads are daemons, unlike an executor's, so a stuck call cannot block the exit."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Future | None] = SimpleQueue()
        self._lock, self._threads, self._open = threading.Lock(), 0, set[Future]()

    def start(self, call: Callable[[], Any]) -> Future:
        with self._lock:
            self._open.add(future := Future(call))
            if self._threads < min(len(self._open), _MOST_THREADS):
                self._threads += 1
                start_thread("oarlock rpc", self._serve, stop=self.close)
        self._queue.put(future)
        return future

    def finish(self) -> None:
        """Wait for the calls so far. Their errors stay with their futures."""
        with self._lock:
            unfinished = list(self._open)
        for future in unfinished:
            future._finish()
            if not isinstance(error := future._outcome.exception(), Exception | None):
                raise error  # such as Ctrl-C, while this thread made the call

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    def _serve(self) -> None:
        while future := self._queue.get():
            future._run()
            future._outcome.add_done_callback(lambda _, done=future: self._open.discard(done))  # type: ignore[misc]
            del future
