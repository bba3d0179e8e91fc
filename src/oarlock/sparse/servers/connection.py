"""This module connects a trainer to its job's servers."""

import contextlib
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from oarlock.base import environment, network
from oarlock.base.errors import CollectiveTimeoutError, RankLostError, RpcError, UsageError
from oarlock.base.jobdir import JobDir
from oarlock.rpc import wire
from oarlock.rpc.client import Client, WorkerInfo
from oarlock.rpc.packing import packed
from oarlock.sparse.row_cache import RowCache
from oarlock.sparse.servers.role import ProcessRole
from oarlock.sparse.servers.service import TrainerCall, answer
from oarlock.sparse.servers.stalls import report_stalls

_SECONDS_BETWEEN_TRIES = 0.05


@dataclass(frozen=True)
class SyncMode:
    is_async: bool = False
    #: In geo mode, a trainer takes this many steps alone.
    local_steps: int = 0

    def __str__(self) -> str:
        geo = f"geo, every {self.local_steps} steps"
        return geo if self.local_steps else "asynchronous" if self.is_async else "synchronous"


class DenseReplica(Protocol):
    """This is a trainer's copy of dense parameters, which a barrier must leave equal on all
    trainers.
    """

    def flush(self) -> None: ...
    def progress(self) -> Any: ...
    def catch_up(self, progress: dict[int, Any]) -> None: ...


class Servers:
    def __init__(self, role: ProcessRole) -> None:
        self.role, self.count = role, len(role.servers)
        #: The mode is known once an optimizer has been distributed.
        self.mode: SyncMode | None = None
        self.members: list[DenseReplica] = []
        self.caches = weakref.WeakSet[RowCache]()
        self._workers = [WorkerInfo(f"server {i}", i, *x) for i, x in enumerate(role.servers)]
        self._client, self._liveness = Client(secret := role.secret), Client(secret)
        self._stopped = threading.Event()
        self._barriers, self._loads = 0, Counter[str]()
        for each in self._workers:
            _await_listening(each)
        self._ask(self._liveness, "join", [(role, each.rank) for each in self._workers])
        if role.index == 0 and role.trainers > 1:  # its output is the one that is shown
            report_stalls(lambda seconds: self.one(0, "stall", seconds), self._stopped)

    @property
    def is_in_step(self) -> bool:
        """Return whether each step waits for other trainers."""
        return self.role.trainers > 1 and not (self.mode and self.mode.is_async)

    @property
    def is_geo(self) -> bool:
        return bool(self.mode and self.mode.local_steps)

    def each(self, method: str, arguments: Sequence[Sequence[Any] | None]) -> list[Any]:
        """Call each server with its own arguments.

        A server whose arguments are None is left out.
        """
        return self._ask(self._client, method, arguments)

    def all(self, method: str, *arguments: Any) -> list[Any]:
        return self.each(method, [arguments] * self.count)

    def one(self, server: int, method: str, *arguments: Any) -> Any:
        return self.each(method, [*[None] * server, arguments])[0]

    def call(self, what: str) -> TrainerCall:
        return self.role.index, what

    def set_mode(self, mode: SyncMode) -> None:
        if self.mode not in (None, mode):
            raise UsageError(f"This job is {self.mode}, so an optimizer cannot be {mode}.")
        self.mode = mode

    @contextlib.contextmanager
    def once(self, what: str) -> Iterator[bool]:
        """Yield whether this trainer is the first to load `what`.

        If it is not, the first has finished.

        All may make the same load, and a late one would undo what the others have learnt since.
        """
        self._loads[what] += 1
        is_first = self.one(0, "claim", what, (self._barriers, self._loads[what]))
        try:
            yield is_first
        finally:
            if is_first:
                self.one(0, "release", what)

    def note_barrier(self) -> None:
        """Restart the counts of loads, so that loads which only some trainers have made no longer
        skew them.
        """
        self._barriers += 1
        self._loads.clear()

    def write_back(self) -> None:
        for each in list(self.caches):
            each.write_back()

    def flush(self) -> None:
        """Send the servers everything that this trainer has learnt alone."""
        self.write_back()
        for each in self.members:
            each.flush()

    def barrier(self) -> None:
        self.flush()
        call = self.call(f"barrier_worker, with {len(self.members)} optimizer(s)")
        progress = self.all("gather", call, [each.progress() for each in self.members], True)[0]
        self.note_barrier()
        for number, each in enumerate(self.members):
            each.catch_up({trainer: own[number] for trainer, own in progress.items()})

    def stop(self) -> None:
        if not self._stopped.is_set():
            self.flush()
            self._ask(self._liveness, "leave", [()] * self.count)
            self._stopped.set()
            self._client.close()
            self._liveness.close()

    def _ask(
        self, client: Client, method: str, arguments: Sequence[Sequence[Any] | None]
    ) -> list[Any]:
        if self._stopped.is_set():
            raise UsageError("This trainer has stopped, and the servers may be gone with its rows.")
        pairs = zip(self._workers, arguments, strict=False)
        calls = [(x, packed((answer, (method, *own), {}))) for x, own in pairs if own is not None]
        # A rendezvous has the server's own time limit, which can say who is missing.
        patience = environment.group_timeout().total_seconds() + wire.SECONDS_TO_GREET
        deadline = None if method in ("gather", "shrink", "claim") else time.monotonic() + patience
        try:
            return client.call_all(calls, deadline)
        except RpcError as error:
            raise RankLostError(f"Trainer {self.role.index} has lost a server. {error}") from None


_role: ProcessRole | None = None
_servers: Servers | None = None
_connecting = threading.Lock()


def role() -> ProcessRole:
    return _role or ProcessRole.from_environment()


def assume(new: ProcessRole) -> None:
    """Take that role, in place of the one that the environment gives."""
    global _role
    if _servers and _servers.role != new:
        raise UsageError(f"This process has joined as {_servers.role}, so it cannot be {new}.")
    _role = new


def is_asynchronous() -> bool:
    """Return whether this trainer is connected to servers, and steps without waiting for the
    others.
    """
    return _servers is not None and not _servers.is_in_step


def current() -> Servers | None:
    """Return a trainer's servers, if the job has any. The first call waits until they are up."""
    global _servers
    with _connecting:
        if _servers is None and (own := role()).servers and not own.is_server:
            _servers = Servers(own)
        return _servers


def _await_listening(server: WorkerInfo) -> None:
    who = f"{server.name.capitalize()}, at {network.endpoint(server.ip, server.port)},"
    deadline, job = time.monotonic() + environment.group_timeout().total_seconds(), JobDir.current()
    while True:
        try:
            return socket.create_connection((server.ip, server.port), wire.SECONDS_TO_GREET).close()
        except socket.gaierror as error:
            raise RankLostError(f"{who} cannot be found: {error.strerror}.") from None
        except OSError:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        if job and job.server_exit_marker(server.rank).exists():
            raise RankLostError(f"{who} has ended. A server must call fleet.run_server().")
        if time.monotonic() > deadline:
            raise CollectiveTimeoutError(f"{who} did not start within PADDLE_PG_TIMEOUT.")
