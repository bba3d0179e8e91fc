"""The launchers of several hosts meet in a c10d store, which the master's serves.

A thread does all the talking. A store's call cannot be interrupted, and blocks for minutes when
the other end is frozen or cut off.
"""

import contextlib
import errno
import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pydantic

from oarlock.base import network
from oarlock.base.errors import ArgumentError, UnavailableError
from oarlock.base.flags import flag
from oarlock.launch.meeting import Meeting
from oarlock.launch.orders import Host, Order, Policy

_TICK, _SECONDS_TO_PART, _SECONDS_BETWEEN_COMPLAINTS = 0.05, 3.0, 10.0
#: The bounds on the silence after which a host counts as lost.
_LEAST_SILENCE, _MOST_SILENCE = 3.0, 10.0
_WORD, _ORDER = pydantic.TypeAdapter(tuple[int, Host]), pydantic.TypeAdapter(Order)

log = logging.getLogger("oarlock.run")


@dataclass(frozen=True)
class Master:
    host: str
    #: 0 if this launcher is to choose one, and tell its user.
    port: int
    #: This host's rank and address, if they were given.
    rank: int | None
    own_address: str | None
    #: The flags, beside --nnodes, that all hosts must have alike.
    terms: str


class _Silence:
    """Time in which this process has not run is not held against others."""

    def __init__(self) -> None:
        self._seconds, self._looked_at, self._last = 0.0, time.monotonic(), object()

    def after(self, sign_of_life: object) -> float:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._seconds += min(self._looked_at - before, 1.0)
        if sign_of_life != self._last:
            self._seconds, self._last = 0.0, sign_of_life
        return self._seconds


class StoreMeeting(Meeting):
    pause = _TICK

    def __init__(self, policy: Policy, master: Master) -> None:
        super().__init__(policy)
        self._master, self._order, self._ticks = master, Order(), 0
        self._patience = min(max(flag("FLAGS_stall_seconds"), _LEAST_SILENCE), _MOST_SILENCE)
        self._silences: dict[int, _Silence] = {}
        self._others: dict[int, Host] = {}
        self._last_order: Order | None = None
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._is_closed = False

    def open(self) -> None:
        master, listener = self._master, self._listener()
        port = listener.getsockname()[1] if listener else master.port
        self.store_endpoint = network.endpoint(master.host, port)
        if not master.port:
            log.warning("Start the other hosts with --master %s.", self.store_endpoint)
        if listener:
            own, theirs = network.address_toward(master.host), ""
        else:
            own, theirs = self._reach()
        self.say(address=master.own_address or own, master_address=theirs or own, rank=master.rank)
        self._store = self._connect(port, listener)
        self._check_terms(is_master=listener is not None)
        self.number = 0 if listener else self._store.add("launchers/count", 1)
        self._thread.start()

    def order(self) -> Order:
        silence = self._silences.setdefault(-1, _Silence()).after(self._ticks)
        if self._order.action != "end" and (
            silence > self._patience or not self._thread.is_alive()
        ):
            message = (
                f"The master at {self.store_endpoint} is gone, or cannot be reached from here. "
                "This host stops. Start it again to rejoin; if the master is gone, start all again."
            )
            return Order("end", message=message, exit_code=1)
        return self._order

    def close(self, exit_code: int) -> None:
        self.say(is_leaving=True, is_running=False)
        if self.number == 0 and self._order.action != "end":
            why = self.host.fault.message + "\n" if self.host.fault else ""
            message = f"{why}That is the master's host, so the job ends."
            self._last_order = Order("end", message=message, exit_code=exit_code, is_gentle=True)
        heard_at = self._ticks + 2
        self._await(lambda: self._ticks >= heard_at)
        # The others must read that before the store goes.
        self._await(lambda: all(x.is_leaving and not x.is_running for x in self._others.values()))
        self._is_closed = True
        self._await(lambda: False)

    def _await(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _SECONDS_TO_PART
        while self._thread.is_alive() and not condition() and time.monotonic() < deadline:
            time.sleep(_TICK / 5)

    def _listener(self) -> socket.socket | None:
        """The master is the first launcher on that host to listen, unless it was given a rank."""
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

    def _reach(self) -> tuple[str, str]:
        """The addresses of both ends."""
        start, complaints = time.monotonic(), 0
        while True:
            try:
                with socket.create_connection((self._master.host, self._master.port), 2) as probe:
                    return probe.getsockname()[0], probe.getpeername()[0]
            except OSError as error:
                why = f"the master at {self.store_endpoint}: {error.strerror or error}"
            if (waited := time.monotonic() - start) > self.policy.seconds_for_enough:
                raise UnavailableError(f"For {waited:.0f} s, could not reach {why}.")
            if waited >= complaints * _SECONDS_BETWEEN_COMPLAINTS:
                log.warning("Still trying to reach %s.", why)
                complaints += 1
            time.sleep(4 * _TICK)

    def _connect(self, port: int, listener: socket.socket | None) -> Any:
        from torch.distributed import TCPStore  # late: a job on one host starts without torch

        try:
            return TCPStore(
                self._master.host,
                port,
                is_master=listener is not None,
                timeout=timedelta(seconds=max(self.policy.seconds_for_more, 30)),
                wait_for_workers=False,
                master_listen_fd=listener.detach() if listener else None,
            )
        except RuntimeError as error:
            why = str(error).partition("\n")[0]
            raise UnavailableError(f"No master answers at {self.store_endpoint}: {why}") from None

    def _check_terms(self, is_master: bool) -> None:
        ours = f"{self._master.terms} --nnodes {self.policy.least}:{self.policy.most}"
        if is_master:
            self._store.set("launchers/terms", ours)
        if (theirs := self._store.get("launchers/terms").decode()) != ours:
            raise ArgumentError(
                f"The job at {self.store_endpoint} has {theirs}, but this host has {ours}."
            )

    def _talk(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone, which `order` tells
            while not self._is_closed:
                if self.number == 0:
                    self._order = self._decide()
                    self._store.set("launchers/order", _ORDER.dump_json(self._order))
                else:
                    word = _WORD.dump_json((self._ticks, self.host))
                    self._store.set(f"launchers/{self.number}", word)
                    self._order = _ORDER.validate_json(self._store.get("launchers/order"))
                self._ticks += 1
                time.sleep(_TICK)

    def _decide(self) -> Order:
        numbers = range(1, 1 + self._store.add("launchers/count", 0))
        known = [x for x in numbers if x in self._silences or self._store.check([f"launchers/{x}"])]
        words = self._store.multi_get([f"launchers/{each}" for each in known]) if known else []
        self._others = {
            number: host
            for number, (ticks, host) in zip(known, map(_WORD.validate_json, words), strict=True)
            if self._silences.setdefault(number, _Silence()).after(ticks) < self._patience
        }
        hosts = {0: self.host} | self._others
        return self._last_order or self._coordinator.decide(hosts, time.monotonic())
