"""A remote table shards its ids over the servers, by a hash."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import UsageError
from oarlock.sparse.ids import ByIds, places_by_server
from oarlock.sparse.row_cache import RowCache
from oarlock.sparse.rows import RowBatch
from oarlock.sparse.rules import RowUpdateRule, Shrink
from oarlock.sparse.servers.connection import Servers
from oarlock.sparse.spec import TableSpec
from oarlock.sparse.table import ShardStats


class RemoteTable:
    """This `Store` forwards each call to the servers that hold the ids."""

    is_shared = True

    def __init__(self, spec: TableSpec, servers: Servers) -> None:
        self.spec, self._servers = spec, servers
        servers.all("open", spec)

    @property
    def is_geo(self) -> bool:
        return self._servers.is_geo

    def cache_on(self, device: torch.device) -> RowCache:
        if self._servers.is_in_step:
            raise UsageError(
                "In a pass each trainer trains rows by itself, which a synchronous job does not. "
                "Set a_sync in the strategy, and distribute the optimizer before begin_pass."
            )
        self._servers.caches.add(cache := RowCache(self, device, self._servers.role.trainers))
        return cache

    def pull(self, ids: Tensor, seen: Tensor | None) -> Tensor:
        name, places = self.spec.name, places_by_server(ids, self._servers.count)
        asked = [(ids[each], None if seen is None else seen[each]) for each in places]
        if seen is not None and self.spec.entry and self._servers.is_in_step:
            call = self._servers.call(f"a training lookup in {name}")
            found = self._servers.each("pull_together", [(call, name, *each) for each in asked])
        else:
            found = self._servers.each("on_table", [(name, "pull", *each) for each in asked])
        rows = torch.cat(found)
        return torch.empty_like(rows).index_copy_(0, torch.cat(places), rows)

    def update(self, gradient: ByIds, rule: RowUpdateRule) -> None:
        if self._servers.is_in_step:
            raise UsageError(
                f"The optimizer of {self.spec.name} would apply this trainer's gradient alone. "
                "Pass it through fleet.distributed_optimizer."
            )
        self._by_ids("update", gradient.ids, lambda places: (gradient.at(places), rule))

    def apply(self, rule: RowUpdateRule) -> None:
        """Apply the rule to the gradient that the servers have averaged."""
        self._servers.all("apply", self._servers.role.index, self.spec.name, rule)

    def shrink(self, by: Shrink) -> int:
        return shrink_on(self._servers, self.spec.name, by)

    def shard_stats(self) -> list[ShardStats]:
        return [each[0] for each in self._servers.all("on_table", self.spec.name, "shard_stats")]

    def read(self, shard: int, is_waiting: bool, run: range, field: str) -> Tensor:
        arguments = self.spec.name, "read", 0, is_waiting, run, field
        return self._servers.one(shard, "on_table", *arguments)  # type: ignore[no-any-return]

    def loading(self) -> AbstractContextManager[bool]:
        return self._servers.once(f"the table {self.spec.name}")

    def clear(self, lookups: int) -> None:
        self._servers.all("on_table", self.spec.name, "clear", lookups)

    def put(self, part: RowBatch) -> None:
        self._by_ids("put", part.ids, lambda places: (part.at(places),))

    def parts_with(self, ids: Tensor) -> Sequence[RowBatch]:
        return [x for own in self._by_ids("parts_with", ids, lambda at: (ids[at],)) for x in own]

    def merge(self, changes: RowBatch, lookups: int) -> None:
        self._by_ids("merge", changes.ids, lambda places: (changes.at(places), lookups))

    def _by_ids(
        self, method: str, ids: Tensor, arguments: Callable[[Tensor], Sequence[Any]]
    ) -> list[Any]:
        places = places_by_server(ids, self._servers.count)
        return self._servers.each(
            "on_table", [(self.spec.name, method, *arguments(each)) for each in places]
        )


def shrink_on(servers: Servers, name: str | None, by: Shrink) -> int:
    """Shrink one table, or all. This is a barrier, so that it happens once, and between steps."""
    servers.write_back()
    call = servers.call(f"{by} of {name or 'all tables'}")
    return sum(servers.all("shrink", call, name, by))
