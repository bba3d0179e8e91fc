"""The ranks of a job post their heartbeats and findings to a shared key-value store."""

import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch.distributed as c10d

from oarlock.base.heartbeat import Heartbeat
from oarlock.base.jobdir import JobDir
from oarlock.base.threads import start_thread

_T = TypeVar("_T")
_SECONDS_TO_ANSWER = 3.0


class UnreachableError(Exception):
    """The process that serves the store is gone, frozen or disconnected."""


class HeartbeatStore(ABC):
    """This is the key-value interface through which watchdogs communicate."""

    @abstractmethod
    def put(self, key: str, content: bytes) -> None: ...

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def claim(self, key: str) -> bool:
        """Return True for the first rank that claims this key, and False for all others."""

    def close(self) -> None:  # noqa: B027
        """Release the store, which must not be used afterwards."""

    def heartbeats(self, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        found = {rank: self.get(f"heartbeat.{rank}") for rank in ranks}
        return {rank: Heartbeat.from_json(text) for rank, text in found.items() if text}


class FileHeartbeatStore(HeartbeatStore):
    """A job on one host uses a folder, since its c10d `FileStore` would grow with every write."""

    def __init__(self, job: JobDir, name: str) -> None:
        self._job, self._folder = job, job.path / name
        self._folder.mkdir(exist_ok=True)

    def put(self, key: str, content: bytes) -> None:
        self._job.post(self._folder / key, content)

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / key).read_bytes()
        return None

    def claim(self, key: str) -> bool:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self._folder / f"claim.{key}", os.O_CREAT | os.O_EXCL))
            return True
        return False


class TcpHeartbeatStore(HeartbeatStore):
    """This store makes its calls in a separate thread, as they block while the server is frozen."""

    def __init__(self, store: c10d.Store, name: str) -> None:
        # This needs its own connection, because the main thread may hold the job's for minutes.
        self._store = functools.cache(lambda: c10d.PrefixStore(name, store.clone()))  # type: ignore[attr-defined]
        self._calls: SimpleQueue[tuple[Callable[[Any], Any], Future[Any]] | None] = SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._thread = start_thread(
            "oarlock heartbeat store", self._serve, stop=self.close, seconds_to_stop=0
        )

    def put(self, key: str, content: bytes) -> None:
        self._ask(lambda store: store.set(key, content))

    def get(self, key: str) -> bytes | None:
        return self._ask(lambda store: store.get(key) if store.check([key]) else None)

    def claim(self, key: str) -> bool:
        return self._ask(lambda store: bool(store.add(f"claim.{key}", 1) == 1))

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(0 if self._overdue and not self._overdue.done() else _SECONDS_TO_ANSWER)

    def _ask(self, call: Callable[[Any], _T]) -> _T:
        if self._overdue and not (self._overdue.done() and self._overdue.exception() is None):
            raise UnreachableError
        self._calls.put((call, answer := Future[_T]()))
        try:
            return answer.result(_SECONDS_TO_ANSWER)
        except (TimeoutError, RuntimeError):
            self._overdue = answer
            raise UnreachableError from None

    def _serve(self) -> None:
        for call, answer in iter(self._calls.get, None):
            try:
                answer.set_result(call(self._store()))
            except RuntimeError as error:
                answer.set_exception(error)
