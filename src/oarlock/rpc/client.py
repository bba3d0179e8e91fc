"""A client makes calls. Each call has a connection to itself, so it needs no extra thread."""

import contextlib
import socket
import time
from collections import defaultdict, deque
from collections.abc import Sequence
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
    """A worker is known by its name and its rank, and listens at `ip` and `port`."""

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
        return self.call_all([(worker, request)], deadline)[0]

    def call_all(
        self, calls: Sequence[tuple[WorkerInfo, Parts]], deadline: float | None
    ) -> list[Any]:
        """All requests leave before an answer is awaited, so the workers work at the same time."""
        links, answers = list[tuple[WorkerInfo, Wire]](), []
        try:
            for worker, request in calls:
                links.append((worker, link := self._link_to(worker, deadline)))
                link.send(request)
            for worker, link in links:
                answers.append((worker, link.receive()))
        except BaseException as error:
            for _, link in links:  # their answers would go to the next calls
                link.close()
            if isinstance(error, OSError):
                raise _unreachable(worker, error, deadline) from None
            raise
        for worker, link in links:
            idle = self._idle[worker.rank]
            if len(idle) < _MOST_IDLE:
                idle.append(link)
            else:
                link.close()
        return [_result(*each) for each in answers]

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _link_to(self, worker: WorkerInfo, deadline: float | None) -> Wire:
        try:
            link = self._idle[worker.rank].pop()
        except IndexError:
            link = self._connect(worker, deadline)
        link.deadline = deadline
        return link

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


def _unreachable(worker: WorkerInfo, error: OSError, deadline: float | None) -> Exception:
    who = f"Worker {worker.name!r} at {network.endpoint(worker.ip, worker.port)}"
    if deadline is not None and time.monotonic() >= deadline:
        return RpcTimeoutError(f"{who} did not answer in time. It may still be running the call.")
    return RpcError(f"{who} cannot be called: {error.strerror or error}.")


def _result(worker: WorkerInfo, answer: Parts) -> Any:
    result, pickled, traceback = unpacked(answer)
    if traceback is None:
        return result
    raise _remote_error(pickled, f"On worker {worker.name!r}:\n{traceback.rstrip()}")


def _remote_error(pickled: Parts | None, traceback: str) -> Exception:
    """Return the remote error itself if it can be rebuilt here, and else a `RemoteError`."""
    with contextlib.suppress(Exception):
        error: Exception = unpacked(pickled or [])
        error.add_note(traceback)
        return error
    return RemoteError(traceback)
