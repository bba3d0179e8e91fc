"""A process's way to a table: in its own memory or on the servers, and perhaps through a loan."""

import threading
import weakref

import numpy as np
import torch
from torch import Tensor

from oarlock.base import environment
from oarlock.base.errors import UsageError
from oarlock.sparse.gradient import Gradient, Spread
from oarlock.sparse.ids import ByIds, add_rows, distinct
from oarlock.sparse.loan import Loan
from oarlock.sparse.rows import CPU
from oarlock.sparse.rules import Rule, Shrink
from oarlock.sparse.servers import connection
from oarlock.sparse.servers.remote import RemoteTable
from oarlock.sparse.spec import TableSpec
from oarlock.sparse.table import Store, Table

#: Those that belong to the job, and not to this process alone.
OF_THE_JOB = weakref.WeakSet["Access"]()


class Access:
    def __init__(self, spec: TableSpec, is_private: bool = False) -> None:
        self.spec, self._is_private, self._lock = spec, is_private, threading.RLock()
        self._store: Store | None = None
        self.loan: Loan | None = None
        if not is_private:
            OF_THE_JOB.add(self)

    @property
    def store(self) -> Store:
        """It is chosen on first use: a model is built before its job's servers are up."""
        with self._lock:
            if self._store is None:
                servers = None if self._is_private else connection.current()
                self._store = RemoteTable(self.spec, servers) if servers else Table(self.spec)
            return self._store

    def opened_name(self) -> str:
        """By which the servers, if any, now know it."""
        return self.store.spec.name

    def lookup(
        self,
        ids: Tensor,
        events: Tensor | None,
        padding_idx: int | None,
        anchor: Tensor,
        gradient: Gradient | None,
    ) -> Tensor:
        """A row for each id. With a `gradient` it trains; `events` are each id's show and click."""
        if padding_idx is not None:
            real = (ids != padding_idx).nonzero()[:, 0]
            events = None if events is None else events[real]
            rows = self.lookup(ids[real], events, None, anchor, gradient)
            return rows.new_zeros(len(ids), self.spec.width).index_copy(
                0, real.to(rows.device), rows
            )
        ids, places = distinct(ids)
        seen = None if gradient is None else _seen(places, len(ids), events)
        found = ByIds(ids, self._nearest(trains=gradient is not None).pull(ids, seen))
        anchor = anchor if gradient else anchor.detach()
        return Spread.apply(anchor, found, places, gradient)  # type: ignore[no-any-return]

    def step(self, gradient: Gradient, anchors: Tensor, rule: Rule) -> None:
        """`anchors` is the anchor's gradient."""
        (rows, averaged), store = gradient.take(anchors), self.store
        if not (store.is_shared or self._is_private or environment.world_size() == 1):
            raise UsageError(
                f"Each of the {environment.world_size()} ranks would train a table of its own. To "
                "share one, start servers: oarlock run --server_num 1 --trainer_num N."
            )
        if averaged and isinstance(store, RemoteTable):
            store.apply(rule.scaled(averaged))
        if rows:
            self._nearest(trains=True).update(rows, rule)

    def lend(self, device: torch.device) -> Loan:
        """From now on, rows are trained in this process."""
        with self._lock:
            if self.loan is None or self.loan.device != device:
                self.end_loan()
                is_remote = isinstance(store := self.store, RemoteTable)
                self.loan = store.lend(device) if is_remote else Loan(store, device, workers=1)  # type: ignore[attr-defined]
            return self.loan

    def settle(self) -> None:
        if self.loan:
            self.loan.give_back()

    def end_loan(self) -> None:
        self.settle()
        self.loan = None

    def shrink(self, by: Shrink) -> int:
        self.settle()
        return self.store.shrink(by)

    def _nearest(self, trains: bool) -> Store | Loan:
        store = self.store
        is_geo = isinstance(store, RemoteTable) and store.is_geo
        return self.loan or (self.lend(CPU) if trains and is_geo else store)


def _seen(places: Tensor, count: int, events: Tensor | None) -> Tensor:
    """Each distinct id's shows and clicks."""
    if events is not None:
        return add_rows(events.new_zeros(count, 2), places, events)
    seen = np.zeros((count, 2), np.float32)
    seen[:, 0] = np.bincount(places.numpy(), minlength=count)
    return torch.from_numpy(seen)
