"""Before each step, guards check that the Python values which a capture read are unchanged."""

import contextlib
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from oarlock.graph._torch import count_hooks, have_hooks
from oarlock.graph.guards.reachable import MISSING, PLAIN, Binding, Reachable, bytes_of, cached_by

_FORM = operator.attrgetter("shape", "dtype", "requires_grad")


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if type(value) is tuple else isinstance(value, PLAIN)


def is_same(first: Any, second: Any) -> bool:
    """Tell whether two values are so alike that no step could tell them apart."""
    if first is second:
        return True
    return type(first) is type(second) and is_plain(first) and repr(first) == repr(second)


class Guards:
    """Guards compare values with those at their creation. They run each step, so they loop in C."""

    def __init__(self, reachable: Reachable) -> None:
        bindings = [binding for binding, _ in reachable.bindings]
        # Most lie in dicts, and one shared `dict.get` is far kinder to the cache than one each.
        in_dicts = [each for each in bindings if isinstance(each.table, dict)]
        in_cells = [each for each in bindings if each.cell is not None]
        others = [x for x in bindings if not isinstance(x.table, dict) and x.cell is None]
        self._in_cells, self._cells = in_cells, [x.cell for x in in_cells if x.cell is not None]
        self._dicts, self._getters = [x.table for x in in_dicts], [x.table.get for x in others]
        self._bindings = [*in_dicts, *others, *in_cells]
        self._keys = [each.key for each in self._bindings]
        self._values = self._current_values()
        self._tables = [(x, set(x), is_whole) for x, _, is_whole in reachable.tables.values()]
        self._sequences = [each for each, _ in reachable.sequences]
        sized = (x if isinstance(x, dict) else x.keys() for x, *_ in self._tables)
        self._containers = [*sized, *self._sequences]
        self._lengths, self._items = [*map(len, self._containers)], self._current_items()
        self._buffers, self._names = reachable.buffers, reachable.names
        self._objects, self._classes = reachable.objects, [*map(type, reachable.objects)]
        cached = ((each, cached_by(each)) for each in reachable.memoized.values())
        self._cached = [(each, held, set(map(id, held))) for each, held in cached if held]
        self._fixed = set(map(id, reachable.fixed_tensors))
        self._tensors = [each for each in (*self._values, *self._items) if isinstance(each, Tensor)]
        self._kinds = _kinds(self._tensors)

    def replacements(self) -> dict[int, Tensor] | None:
        """Return None if a value has changed, and otherwise the tensors that have been replaced.

        A program reads another tensor of the same kind just as well. The replacements are returned
        by the id of the tensor that was captured.
        """
        values = self._current_values()
        is_intact = all(map(operator.is_, values, self._values))
        replaced = {} if is_intact else self._replaced_among(values)
        if replaced is None or not self._has_same_contents():
            return None
        tensors = [replaced.get(id(x), x) for x in self._tensors] if replaced else self._tensors
        return replaced if _kinds(tensors) == self._kinds else None

    @contextlib.contextmanager
    def as_captured(self) -> Iterator[None]:
        """Inside this block, what has been assigned or added since is as it was, tensors apart."""
        added = [
            (Binding(table, key), MISSING)
            for table, keys, is_whole in self._tables
            for key in set(table) - keys
            if is_whole or key in self._names
        ]
        with contextlib.ExitStack() as stack:
            for binding, then in (*zip(self._bindings, self._values, strict=True), *added):
                now = binding.get()
                # A table of hooks would get a deleted one back in another order.
                is_reordered = (
                    now is MISSING and isinstance(binding.table, OrderedDict) and binding.table
                )
                if not (isinstance(then, Tensor) or is_same(then, now) or is_reordered):
                    binding.set(then)
                    stack.callback(binding.set, now)
            yield

    def observed(self) -> list[Any]:
        """Return a snapshot for `have_settled`. It holds a tensor's kind, and not the tensor."""
        cached = (x for each, *_ in self._cached for x in cached_by(each))
        found = (*self._current_values(), *self._current_items(), *cached)
        return [
            *(_kind(each) if isinstance(each, Tensor) else each for each in found),
            *map(len, self._containers),
            *(hash(bytes_of(array)) for array, _ in self._buffers),
        ]

    def changed(self) -> Any:
        """Return the name or the key of a plain value that has changed, if one has."""
        triples = zip(self._keys, self._values, self._current_values(), strict=True)
        return next(
            (key for key, old, new in triples if is_plain(new) and not is_same(old, new)), None
        )

    def _replaced_among(self, values: Sequence[Any]) -> dict[int, Tensor] | None:
        successors: dict[int, Tensor] = {}
        for old, new in zip(self._values, values, strict=True):
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                # A program has one input for a tensor, in however many places that was held.
                if (
                    successors.setdefault(id(old), old if id(old) in self._fixed else new)
                    is not new
                ):
                    return None
            elif not is_same(old, new):
                return None
        return successors

    def _has_same_contents(self) -> bool:
        if [*map(len, self._containers)] != self._lengths:
            if [*map(len, self._sequences)] != self._lengths[len(self._tables) :]:
                return False
            for table, keys, is_whole in self._tables:
                added = set(table) - keys if len(table) != len(keys) else ()
                if added and (is_whole or not self._names.isdisjoint(added)):
                    return False
        items = self._current_items()
        if not (
            all(map(operator.is_, items, self._items)) or all(map(is_same, items, self._items))
        ):
            return False
        return (
            all(map(operator.is_, map(type, self._objects), self._classes))
            and all(ids.issubset(map(id, cached_by(each))) for each, _, ids in self._cached)
            and all(bytes_of(array) == data for array, data in self._buffers)
        )

    def _current_values(self) -> list[Any]:
        keys, missing = iter(self._keys), itertools.repeat(MISSING)
        values = [*map(dict.get, self._dicts, keys, missing)]
        values += map(operator.call, self._getters, keys, missing)
        try:
            return values + [each.cell_contents for each in self._cells]
        except ValueError:  # one is empty
            return values + [each.get() for each in self._in_cells]

    def _current_items(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._sequences)]


def have_settled(before: Sequence[Any], now: Sequence[Any]) -> bool:
    """Tell whether nothing has changed between two calls of `Guards.observed`."""
    return len(before) == len(now) and all(map(is_same, before, now))


def _kinds(tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
    hooks = [*map(count_hooks, tensors)] if have_hooks(tensors) else []
    return [*map(_FORM, tensors)], hooks if any(hooks) else []


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return *_FORM(tensor), count_hooks(tensor)
