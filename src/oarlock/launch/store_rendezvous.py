"""The launchers of several hosts rendezvous in a c10d store, which the master's launcher serves.

A background thread makes all calls to the store, because such a call cannot be interrupted, and
blocks for minutes when the other end is frozen or disconnected.

Anybody who reaches a store can write to it. So every post is signed with a key that is new for each
job, and is numbered so that an old post cannot be replayed.
"""

import contextlib
import errno
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

import pydantic

from oarlock.base import network, secret
from oarlock.base.errors import ArgumentError, SecretError, UnavailableError
from oarlock.base.flags import flag
from oarlock.base.threads import start_thread
from oarlock.launch.logs import log
from oarlock.launch.protocol import Directive, ElasticPolicy, HostStatus
from oarlock.launch.rendezvous import LauncherRendezvous

_T = TypeVar("_T")
_TICK, _SECONDS_TO_PART, _SECONDS_TO_ANSWER, _SECONDS_AT_EXIT = 0.05, 3.0, 5.0, 1.0
#: These bound the silence after which a host counts as lost.
_LEAST_SILENCE, _MOST_SILENCE = 3.0, 10.0
_STATUS, _DIRECTIVE = (
    pydantic.TypeAdapter(tuple[int, HostStatus]),
    pydantic.TypeAdapter(tuple[int, Directive]),
)
_TERMS = "launchers/terms"


@dataclass(frozen=True)
class MasterConfig:
    """This says where the master is, and how this host joins it."""

    host: str
    #: The port is 0 if this launcher is to choose one and print it.
    port: int
    #: These are this host's rank and address, if the user gave them.
    rank: int | None
    own_address: str | None
    #: These flags, besides --nnodes, must be equal on all hosts.
    terms: str


class _SilenceTimer:
    """This timer measures a peer's silence, without the time in which this process was stopped."""

    def __init__(self) -> None:
        self._seconds, self._polled_at, self._last = 0.0, time.monotonic(), object()

    def after(self, sign_of_life: object) -> float:
        before, self._polled_at = self._polled_at, time.monotonic()
        self._seconds += min(self._polled_at - before, 1.0)
        if sign_of_life != self._last:
            self._seconds, self._last = 0.0, sign_of_life
        return self._seconds


class _SignedKey(Generic[_T]):
    """One launcher writes signed values to this key of the store, and others read them."""

    def __init__(self, name: str, form: pydantic.TypeAdapter[tuple[int, _T]], key: bytes) -> None:
        self.name, self._form, self._key = f"launchers/{name}", form, key
        #: These are the latest authentic value that was read, and its sequence number.
        self.content: _T | None = None
        self.ticks = -1

    def post(self, store: Any, ticks: int, content: _T) -> None:
        text = self._form.dump_json((ticks, content))
        store.set(self.name, secret.signed(self._key, self.name, text))

    def take(self, found: bytes) -> bool:
        """Accept a value that was read from the store. Return False if it is forged or outdated."""
        if (text := secret.verified(self._key, self.name, found)) is None:
            return False
        ticks, content = self._form.validate_json(bytes(text))
        if ticks >= self.ticks:
            self.ticks, self.content = ticks, content
        return ticks == self.ticks


class StoreRendezvous(LauncherRendezvous):
    """This rendezvous exchanges statuses and directives through the master's TCP store."""

    pause = _TICK

    def __init__(self, policy: ElasticPolicy, master: MasterConfig) -> None:
        super().__init__(policy)
        self._master, self._directive, self._ticks = master, Directive(), 0
        self._patience = min(max(flag("FLAGS_stall_seconds"), _LEAST_SILENCE), _MOST_SILENCE)
        self._silences: dict[int, _SilenceTimer] = {}
        self._slots: dict[int, _SignedKey[HostStatus]] = {}
        self._others: dict[int, HostStatus] = {}
        self._last_directive: Directive | None = None
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()

    def open(self) -> None:
        master = self._master
        shared = secret.secret_for(is_one_host=network.is_loopback(master.host))
        _import_torch_quietly()  # a master that listens must be able to answer
        listener = self._listener()
        port = listener.getsockname()[1] if listener else master.port
        self.store_endpoint = network.endpoint(master.host, port)
        if not master.port:
            log.warning("Start the other hosts with --master %s.", self.store_endpoint)
        if listener:
            own, theirs = network.address_toward(master.host), ""
        else:
            seconds = self.policy.seconds_for_enough
            own, theirs = network.reach_master(master.host, port, seconds, 1.0, log.warning)
        self.update_status(
            address=master.own_address or own, master_address=theirs or own, rank=master.rank
        )
        self._in_time(lambda: self._join(port, listener, shared))
        self._thread = start_thread(
            "oarlock rendezvous",
            self._exchange_until_closed,
            stop=self._closing.set,
            seconds_to_stop=_SECONDS_AT_EXIT,
        )

    def directive(self) -> Directive:
        silence = self._silences.setdefault(-1, _SilenceTimer()).after(self._ticks)
        if self._directive.action != "end" and (
            silence > self._patience or not self._is_connected()
        ):
            message = (
                f"The master at {self.store_endpoint} is gone, or cannot be reached from here. "
                "This host stops. Start it again to rejoin; if the master is gone, start all again."
            )
            return Directive("end", message=message, exit_code=1)
        return self._directive

    def close(self, exit_code: int) -> None:
        self.update_status(is_leaving=True, is_running=False)
        if self.number == 0 and self._directive.action != "end":
            why = self.host.fault.message + "\n" if self.host.fault else ""
            message = f"{why}That is the master's host, so the job ends."
            self._last_directive = Directive(
                "end", message=message, exit_code=exit_code, is_graceful=True
            )
        heard_at = self._ticks + 2
        self._await(lambda: self._ticks >= heard_at)
        # The others must read that before the store goes.
        self._await(lambda: all(x.is_leaving and not x.is_running for x in self._others.values()))
        self._closing.set()

    def _is_connected(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _await(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _SECONDS_TO_PART
        while self._is_connected() and not condition() and time.monotonic() < deadline:
            time.sleep(_TICK / 5)

    def _listener(self) -> socket.socket | None:
        """Listen if this launcher is the master.

        That is the first launcher on the master's host, unless it was given another rank.
        """
        master = self._master
        if master.rank or not (master.rank == 0 or network.is_own(master.host)):
            return None
        try:
            return network.listener(master.host, master.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE and master.rank is None:
                return None
            where = network.endpoint(master.host, master.port)
            raise ArgumentError(f"The master cannot listen at {where}: {error.strerror}.") from None

    def _in_time(self, join: Callable[[], None]) -> None:
        """Run `join` with a time limit, as another program may hold the port and not answer."""
        outcome = Future[None]()

        def attempt() -> None:
            try:
                join()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        start_thread("oarlock join", attempt, stop=lambda: None, seconds_to_stop=_SECONDS_AT_EXIT)
        if not wait([outcome], _SECONDS_TO_ANSWER).done:  # a slow name server can take that long
            log.warning("Still waiting for an answer from %s.", self.store_endpoint)
        try:
            outcome.result(max(self.policy.seconds_for_more, _SECONDS_TO_ANSWER))
        except SecretError:
            raise
        except (TimeoutError, RuntimeError):
            raise UnavailableError(
                f"Something listens at {self.store_endpoint}, but no master answers there. "
                "Check --master, and that no other program has that port."
            ) from None

    def _join(self, port: int, listener: socket.socket | None, shared: bytes) -> None:
        """Connect, and check the job's secret and terms. A refused launcher has written nothing."""
        from torch.distributed import TCPStore

        store: Any = TCPStore(
            self._master.host,
            port,
            is_master=listener is not None,
            timeout=timedelta(seconds=max(self.policy.seconds_for_more, 30)),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        ours = f"{self._master.terms} --nnodes {self.policy.least}:{self.policy.most}"
        if listener:
            text = os.fsencode(f"{secrets.token_hex(16)} {ours}")
            store.set(_TERMS, secret.signed(shared, _TERMS, text))
        if (terms := secret.verified(shared, _TERMS, store.get(_TERMS))) is None:
            raise SecretError(
                f"The job at {self.store_endpoint} has another secret than this host. "
                + secret.ADVICE
            )
        if (theirs := os.fsdecode(bytes(terms)).partition(" ")[2]) != ours:
            raise ArgumentError(
                f"The job at {self.store_endpoint} has {theirs}, but this host has {ours}."
            )
        self._store, self._key = store, secret.signature(shared, "launchers", terms)
        self.number = 0 if listener else store.add("launchers/count", 1)

    def _exchange_until_closed(self) -> None:
        directives, own = (
            _SignedKey("directive", _DIRECTIVE, self._key),
            self._status_key(self.number),
        )
        with contextlib.suppress(RuntimeError):  # the store is gone, which `directive` reports
            while not self._closing.is_set():
                if self.number == 0:
                    self._directive = self._decide()
                    directives.post(self._store, self._ticks, self._directive)
                    self._ticks += 1
                else:
                    own.post(self._store, self._ticks, self.host)
                    if directives.take(self._store.get(directives.name)) and directives.content:
                        self._directive = directives.content
                        self._ticks += 1
                time.sleep(_TICK)

    def _status_key(self, number: int) -> _SignedKey[HostStatus]:
        return _SignedKey(str(number), _STATUS, self._key)

    def _decide(self) -> Directive:
        store, slots = self._store, self._slots
        for number in range(1, 1 + store.add("launchers/count", 0)):
            if number not in slots and store.check([(slot := self._status_key(number)).name]):
                slots[number] = slot
        found = store.multi_get([each.name for each in slots.values()]) if slots else []
        for slot, each in zip(slots.values(), found, strict=True):
            slot.take(each)
        self._others = {
            number: slot.content
            for number, slot in sorted(slots.items())
            if slot.content
            and self._silences.setdefault(number, _SilenceTimer()).after(slot.ticks)
            < self._patience
        }
        hosts = {0: self.host} | self._others
        return self._last_directive or self._coordinator.decide(hosts, time.monotonic())


def _import_torch_quietly() -> None:
    """Import torch without C++ logging, which prints a stack for every failed store call."""
    variable = "TORCH_CPP_LOG_LEVEL"
    with contextlib.ExitStack() as undo:
        if variable not in os.environ:
            os.environ[variable] = "FATAL"
            undo.callback(os.environ.pop, variable)  # the ranks are not to inherit it
        import torch.distributed  # noqa: F401  # late: a job on one host starts without torch
