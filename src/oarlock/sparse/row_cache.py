"""A worker trains cached rows by itself, and writes them back as differences."""

import threading

import torch
from torch import Tensor

from oarlock.sparse.ids import ByIds, IdIndex
from oarlock.sparse.rows import COUNTS
from oarlock.sparse.rules import RowUpdateRule
from oarlock.sparse.table import Store, Table


class RowCache:
    """A cache holds copies of a store's rows.

    Changes of values are written back divided by `workers`, and counts are added whole.
    """

    def __init__(self, origin: Store, device: torch.device, workers: int) -> None:
        self._origin, self._workers, self._lock = origin, workers, threading.RLock()
        self.device = device
        #: These hold the rows as they are now, and as they were fetched.
        self._own, self._before = Table(origin.spec, device), Table(origin.spec)
        self._own.lookups = origin.shard_stats()[0].lookups
        self._asked = IdIndex()

    def prefetch(self, ids: Tensor) -> None:
        with self._lock:
            if not len(new := ids[self._asked.find(ids) < 0]):
                return
            for part in self._origin.parts_with(new):
                self._own.put(part)
                self._before.put(part._replace(state=part.state[:, :0]))
            self._asked.find(new, adds=True)

    def pull(self, ids: Tensor, seen: Tensor | None) -> Tensor:
        with self._lock:
            self.prefetch(ids)
            return self._own.pull(ids, seen)

    def update(self, gradient: ByIds, rule: RowUpdateRule) -> None:
        with self._lock:
            self.prefetch(gradient.ids)  # they may have gone back since they were looked up
            self._own.update(gradient, rule)

    def write_back(self) -> None:
        """Write the changes back and empty the cache, so that its next rows have the other workers'
        changes.
        """
        with self._lock:
            own, before = self._own, self._before
            for now, then in ((own.rows, before.rows), (own.waiting, before.waiting)):
                changes = now.whole()
                changes.rows.sub_(then.matrix.gather(before.positions_for(changes.ids, then)))
                changes.rows[:, COUNTS:] /= self._workers
                self._origin.merge(changes.at(changes.rows.any(1)), own.lookups)
            self.forget(own.lookups)

    def forget(self, lookups: int) -> None:
        self._own.clear(lookups)
        self._before.clear(0)
        self._asked = IdIndex()
