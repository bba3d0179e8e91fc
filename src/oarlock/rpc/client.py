"""Makes calls. Each has a connection to itself, and is answered in the thread that waits for it."""

import contextlib
import socket
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from oarlock.base import network
from oarlock.base.errors import RemoteError, RpcError, RpcTimeoutError
from oarlock.rpc import wire
from oarlock.rpc.packing import Parts, unpacked
from oarlock.rpc.wire import Wire

_MOST_IDLE, _SECONDS_TO_CONNECT = 16, 3 * wire.SECONDS_TO_GREET


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    name: str
    rank: int
    ip: str
    port: int

    def __repr__(self) -> str:
        return f"{{name: {self.name}, rank: {self.rank}, ip: {self.ip}, port: {self.port}}}"


class Client:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._idle: dict[int, deque[Wire]] = defaultdict(deque)

    def call(self, worker: WorkerInfo, request: Parts, deadline: float | None) -> Any:
        try:
            answer = self._exchange(worker, request, deadline)
        except OSError as error:
            who = f"Worker {worker.name!r} at {network.endpoint(worker.ip, worker.port)}"
            if deadline is not None and time.monotonic() >= deadline:
                message = f"{who} did not answer in time. It may still be running the call."
                raise RpcTimeoutError(message) from None
            raise RpcError(f"{who} cannot be called: {error.strerror or error}.") from None
        result, pickled, traceback = unpacked(answer)
        if traceback is None:
            return result
        raise _remote_error(pickled, f"On worker {worker.name!r}:\n{traceback.rstrip()}")

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _exchange(self, worker: WorkerInfo, request: Parts, deadline: float | None) -> Parts:
        idle = self._idle[worker.rank]
        try:
            link = idle.pop()
        except IndexError:
            link = self._connect(worker, deadline)
        try:
            link.deadline = deadline
            link.send(request)
            answer = link.receive()
        except BaseException:  # its answer would go to the next call
            link.close()
            raise
        if len(idle) < _MOST_IDLE:
            idle.append(link)
        else:
            link.close()
        return answer

    def _connect(self, worker: WorkerInfo, deadline: float | None) -> Wire:
        seconds = (
            _SECONDS_TO_CONNECT if deadline is None else max(deadline - time.monotonic(), 1e-6)
        )
        link = Wire(socket.create_connection((worker.ip, worker.port), seconds))
        link.deadline = deadline  # without one, a worker that is busy may take its time
        with contextlib.ExitStack() as undo:
            undo.callback(link.close)
            link.greeted(self._secret, is_server=False)
            undo.pop_all()
        return link


def _remote_error(pickled: Parts | None, traceback: str) -> Exception:
    """The error itself, if it can be rebuilt here."""
    with contextlib.suppress(Exception):
        error: Exception = unpacked(pickled or [])
        error.add_note(traceback)
        return error
    return RemoteError(traceback)
