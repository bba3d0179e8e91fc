"""A client reaches a table in this process's memory or on the servers, perhaps through a
row cache.
"""

import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from oarlock.base import environment
from oarlock.base.errors import UsageError
from oarlock.sparse.anchor_gradient import marked, terms_of
from oarlock.sparse.gradient import TableGradient
from oarlock.sparse.ids import ByIds, add_rows, distinct
from oarlock.sparse.row_cache import RowCache
from oarlock.sparse.rows import CPU
from oarlock.sparse.rules import RowUpdateRule, Shrink
from oarlock.sparse.servers import connection
from oarlock.sparse.servers.remote import RemoteTable
from oarlock.sparse.spec import TableSpec
from oarlock.sparse.table import Store, Table

#: These tables belong to the job, and not to this process alone.
SHARED_TABLES = weakref.WeakSet["TableClient"]()


class TableClient:
    def __init__(self, spec: TableSpec, is_private: bool = False) -> None:
        self.spec, self._is_private, self._lock = spec, is_private, threading.RLock()
        self._store: Store | None = None
        self.cache: RowCache | None = None
        if not is_private:
            SHARED_TABLES.add(self)

    @property
    def store(self) -> Store:
        """Return the store.

        It is chosen on first use, because a model is built before the servers are up.
        """
        with self._lock:
            if self._store is None:
                servers = None if self._is_private else connection.current()
                self._store = RemoteTable(self.spec, servers) if servers else Table(self.spec)
            return self._store

    def opened_name(self) -> str:
        """Open the table on the servers, if there are any, and return its name."""
        return self.store.spec.name

    def lookup(
        self,
        ids: Tensor,
        events: Tensor | None,
        padding_idx: int | None,
        anchor: Tensor,
        gradient: TableGradient | None,
    ) -> Tensor:
        """Return a row for each id.

        With a `gradient` it trains, and `events` are each id's show and click.
        """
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
        return _GatherRows.apply(anchor, found, places, gradient)  # type: ignore[no-any-return]

    def step(self, gradient: TableGradient, anchors: Tensor, rule: RowUpdateRule) -> None:
        """Update the rows that have a gradient. `anchors` is the gradient of the table's anchor."""
        (rows, averaged), store = terms_of(anchors, gradient), self.store
        if not (store.is_shared or self._is_private or environment.world_size() == 1):
            raise UsageError(
                f"Each of the {environment.world_size()} ranks would train a table of its own. To "
                "share one, start servers: oarlock run --server_num 1 --trainer_num N."
            )
        if averaged and isinstance(store, RemoteTable):
            store.apply(rule.scaled(averaged))
        if rows:
            self._nearest(trains=True).update(rows, rule)

    def cache_on(self, device: torch.device) -> RowCache:
        """Train the rows in a cache on that device from now on."""
        with self._lock:
            if self.cache is None or self.cache.device != device:
                self.drop_cache()
                if isinstance(store := self.store, RemoteTable):
                    self.cache = store.cache_on(device)
                else:
                    self.cache = RowCache(store, device, workers=1)
            return self.cache

    def flush(self) -> None:
        if self.cache:
            self.cache.write_back()

    def drop_cache(self) -> None:
        self.flush()
        self.cache = None

    def shrink(self, by: Shrink) -> int:
        self.flush()
        return self.store.shrink(by)

    def _nearest(self, trains: bool) -> Store | RowCache:
        store = self.store
        is_geo = isinstance(store, RemoteTable) and store.is_geo
        return self.cache or (self.cache_on(CPU) if trains and is_geo else store)


class _GatherRows(Function):
    """Forward copies each distinct id's row to its places. Backward sums their gradients by id."""

    @staticmethod
    def forward(
        context: Any, anchor: Tensor, found: ByIds, places: Tensor, gradient: TableGradient
    ) -> Tensor:
        context.lookup = anchor.detach(), found.ids, places, gradient
        return found.rows.to(anchor).index_select(0, places.to(anchor.device))

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_place: Tensor) -> tuple[Tensor | None, ...]:
        anchor, ids, places, gradient = context.lookup
        sums = by_place.new_zeros(len(ids), by_place.shape[1], dtype=torch.float32)
        is_first = gradient.add(ByIds(ids, add_rows(sums, places, by_place)))
        # Autograd would add several into a plain tensor, which a hook could change unnoticed.
        zero = marked(torch.zeros_like(anchor), gradient, None) if is_first else None
        return zero, None, None, None


def _seen(places: Tensor, count: int, events: Tensor | None) -> Tensor:
    """Return each distinct id's shows and clicks."""
    if events is not None:
        return add_rows(events.new_zeros(count, 2), places, events)
    seen = np.zeros((count, 2), np.float32)
    seen[:, 0] = np.bincount(places.numpy(), minlength=count)
    return torch.from_numpy(seen)
