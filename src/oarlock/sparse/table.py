"""A table in this process's memory may be the whole table, a server's shard, or a
worker's cache.
"""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from oarlock.sparse.entries import CountFilterEntry, score_of
from oarlock.sparse.ids import ByIds, add_rows, uniforms
from oarlock.sparse.rows import AGE, COUNTS, CPU, RowBatch, Rows
from oarlock.sparse.rules import RowUpdateRule, Shrink
from oarlock.sparse.spec import TableSpec

_LOOKUP_SALT = 0xD1342543DE82EF95
_NOTHING_FOUND = (torch.empty(0, dtype=torch.int64, device=CPU),) * 2


class ShardStats(NamedTuple):
    """These are the sizes and the lookup count of one shard."""

    rows: int
    waiting: int
    state_width: int
    lookups: int


class Store(Protocol):
    """A store is a table, wherever it lives. The ids of one call are distinct."""

    spec: TableSpec
    #: This says whether other processes use the same rows.
    is_shared: bool

    def pull(self, ids: Tensor, seen: Tensor | None) -> Tensor:
        """Return the ids' values, or zeros. In training, `seen` has each id's shows and clicks."""

    def update(self, gradient: ByIds, rule: RowUpdateRule) -> None: ...

    def shrink(self, by: Shrink) -> int:
        """Drop rows, and return how many."""

    def shard_stats(self) -> list[ShardStats]: ...

    def read(self, shard: int, is_waiting: bool, run: range, field: str) -> Tensor:
        """Return the `ids`, `counts`, `values` or `state` of a run of positions."""

    def loading(self) -> AbstractContextManager[bool]:
        """Enclose a load that other processes may make too, and yield whether this one is to make
        it.
        """

    def clear(self, lookups: int) -> None: ...

    def put(self, part: RowBatch) -> None: ...

    def parts_with(self, ids: Tensor) -> Sequence[RowBatch]:
        """Return the rows that it has for those ids."""

    def merge(self, changes: RowBatch, lookups: int) -> None:
        """Add to counts and values, and replaces optimizer state."""


class Table:
    """This `Store` keeps its rows in this process. Any thread may call it."""

    is_shared = False

    def __init__(self, spec: TableSpec, device: torch.device = CPU) -> None:
        self.spec, self._device, self._lock = spec, device, threading.Lock()
        self.clear(lookups=0)

    def loading(self) -> AbstractContextManager[bool]:
        return nullcontext(True)

    def clear(self, lookups: int) -> None:
        with self._lock:
            #: This counts lookups in training. Draws for admission depend on it, so each lookup
            #: draws anew.
            self.lookups = lookups
            self.rows, self.waiting = Rows(self.spec.width, self._device), Rows(0)
            #: These are the last ids and their positions. A step usually updates what was just
            #: looked up.
            self._last_found = _NOTHING_FOUND

    def pull(self, ids: Tensor, seen: Tensor | None) -> Tensor:
        with self._lock:
            positions = self.rows.index.find(ids)
            if seen is not None:
                self.lookups += 1
                if (unknown := _unknown(positions)) is not None:
                    admitted = unknown[self._admitted(ids[unknown], seen[unknown])]
                    positions[admitted] = self._make_rows(ids[admitted])
            if _unknown(positions) is None:
                self._last_found = ids, positions
                return self.rows.visit(positions, seen)
            known = (positions >= 0).nonzero()[:, 0]
            rows = self.rows.visit(positions[known], None if seen is None else seen[known])
        return add_rows(rows.new_zeros(len(ids), self.spec.width), known, rows)

    def update(self, gradient: ByIds, rule: RowUpdateRule) -> None:
        with self._lock:
            rows, steps = self.rows, gradient.rows.to(self._device)
            ids, positions = self._last_found
            if ids is not gradient.ids:
                positions = rows.index.find(gradient.ids)
            if _unknown(positions) is not None:
                positions, steps = positions[positions >= 0], steps[positions >= 0]
            if rule.is_plain_sgd:
                add_rows(rows.matrix.tensor[:, COUNTS:], positions, steps, -rule.rate * rule.scale)
                return
            rows.keep_state(rule.state_width(self.spec.width))
            state = rows.state.gather(positions)
            steps = rule.descent(rows.matrix.gather(positions)[:, COUNTS:], steps, state)
            rows.put_state(positions, state)
            add_rows(rows.matrix.tensor[:, COUNTS:], positions, steps, -rule.rate)

    def shrink(self, by: Shrink) -> int:
        with self._lock:
            before, self._last_found = len(self.rows), _NOTHING_FOUND
            for rows in (self.rows, self.waiting):
                counts = rows.matrix.tensor[: len(rows), :COUNTS]
                counts[:, :AGE] *= by.decay
                ages = counts[:, AGE].clamp_(min=0).add_(1)
                is_kept = (score_of(counts) >= by.threshold) & (ages <= by.max_age)
                rows.keep(is_kept if rows is self.rows else is_kept & (counts[:, 0] > 0))
            return before - len(self.rows)

    def shard_stats(self) -> list[ShardStats]:
        with self._lock:
            return [
                ShardStats(len(self.rows), len(self.waiting), self.rows.state.width, self.lookups)
            ]

    def read(self, shard: int, is_waiting: bool, run: range, field: str) -> Tensor:
        with self._lock:
            rows, start, stop = self.waiting if is_waiting else self.rows, run.start, run.stop
            if field == "ids":
                return rows.index.ids(start, stop)
            matrix = rows.matrix.tensor[start:stop]
            fields = {"counts": matrix[:, :COUNTS], "values": matrix[:, COUNTS:]}
            chosen = fields.get(field, rows.state.tensor[start:stop])
            return chosen.to(CPU, copy=True, memory_format=torch.contiguous_format)

    def put(self, part: RowBatch) -> None:
        with self._lock:
            (self.waiting if part.rows.shape[1] == COUNTS else self.rows).put(part)

    def parts_with(self, ids: Tensor) -> Sequence[RowBatch]:
        with self._lock:
            return self.rows.part_with(ids), self.waiting.part_with(ids)

    def merge(self, changes: RowBatch, lookups: int) -> None:
        with self._lock:
            self.lookups = max(self.lookups, lookups)
            rows = self.waiting if changes.rows.shape[1] == COUNTS else self.rows
            positions = self.positions_for(changes.ids, rows)
            add_rows(rows.matrix.tensor, positions, changes.rows)
            rows.put_state(positions, changes.state)

    def positions_for(self, ids: Tensor, rows: Rows) -> Tensor:
        """Return the ids' positions. Absent ids get rows, whatever the entry says."""
        if (unknown := _unknown(positions := rows.index.find(ids))) is not None:
            make = self._make_rows if rows is self.rows else rows.add
            positions[unknown] = make(ids[unknown])
        return positions

    def _admitted(self, ids: Tensor, seen: Tensor) -> Tensor | slice:
        if (entry := self.spec.entry) is None:
            return slice(None)
        if not isinstance(entry, CountFilterEntry):
            draws = uniforms(ids, self.spec.seed + self.lookups * _LOOKUP_SALT, 1)[:, 0]
            return draws < entry.chance(seen)
        has_waited = (positions := self.waiting.index.find(ids)) >= 0
        totals = seen.clone()
        totals[has_waited] += self.waiting.matrix.gather(positions[has_waited])[:, :AGE]
        waits = entry.chance(totals) == 0
        self.waiting.visit(self.waiting.add(ids[waits]), seen[waits])
        return ~waits

    def _make_rows(self, ids: Tensor) -> Tensor:
        rows = torch.nn.functional.pad(self.spec.first_values(ids), (COUNTS, 0))
        if len(self.waiting):  # their counts move over, and the next shrink drops what is left
            has_waited = (positions := self.waiting.index.find(ids)) >= 0
            rows[has_waited, :COUNTS] = counts = self.waiting.matrix.gather(positions[has_waited])
            self.waiting.matrix.scatter(positions[has_waited], torch.zeros_like(counts))
        self.rows.matrix.scatter(positions := self.rows.add(ids), rows)
        return positions


def _unknown(positions: Tensor) -> Tensor | None:
    """Return the places of those that were not found, if there are any."""
    return (positions < 0).nonzero()[:, 0] if positions.numpy().min(initial=0) < 0 else None
