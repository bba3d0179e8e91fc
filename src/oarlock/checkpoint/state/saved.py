"""`SavedState` shows a checkpoint's entries to one rank, and rebuilds nested state from them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from oarlock.checkpoint.blocks import whole_box
from oarlock.checkpoint.manifest import Entry, KeyPath, TensorEntry, ValueEntry, key_of
from oarlock.checkpoint.readers.reader import CheckpointReader, ReadRequest
from oarlock.checkpoint.state import values
from oarlock.checkpoint.state.tensor_loader import TensorLoader
from oarlock.checkpoint.streamed import Deferred

Pending: TypeAlias = Callable[[], Any]
"""Such a function gives a loaded value. It is called once the tensors have been filled."""


class Destination(NamedTuple):
    #: The entry is loaded into this tensor. None asks for a new one on the CPU.
    tensor: Tensor | None = None
    #: The tensor's owner will then cast it to this dtype.
    cast_to: torch.dtype | None = None


DestinationFor: TypeAlias = Callable[[KeyPath, TensorEntry], Destination]


class SavedState:
    def __init__(
        self, reader: CheckpointReader, position: int, size: int, fallback_rank: int | None = None
    ) -> None:
        self.loader = TensorLoader(reader)
        #: These are the entries that have been asked for, by key.
        self.used: dict[str, Entry] = {}
        self._reader = reader
        saver = position if len(reader.random) == size else fallback_rank
        own = {} if saver is None else reader.own.get(saver, {})
        self._entries = {**reader.entries, **own}
        #: These keys have no one value for this job, because its ranks are not those that saved.
        self.ambiguous = reader.per_rank_keys() if saver is None else set()
        self._children: dict[KeyPath, dict[str | int, bool]] = {}
        for entry in self._entries.values():
            is_own = entry.holders is None or saver in entry.holders
            for depth, name in enumerate(entry.path):
                siblings = self._children.setdefault(entry.path[:depth], {})
                siblings[name] = siblings.get(name, False) or is_own

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def has(self, path: KeyPath) -> bool:
        return key_of(path) in self._entries or path in self._children

    def parents_of(self, name: str) -> list[KeyPath]:
        return [path for path, children in self._children.items() if name in children]

    def tensors_in(self, path: KeyPath) -> dict[str, TensorEntry]:
        """Return the tensors that lie directly under `path`, by key."""
        keys = (key_of((*path, name)) for name in self._children.get(path, ()))
        return {key: x for key in keys if isinstance(x := self._entries.get(key), TensorEntry)}

    def entry(self, key: str) -> Entry | None:
        """Return the entry with this key, and record that it is used."""
        if (entry := self._entries.get(key)) is not None:
            self.used[key] = entry
        return entry

    def value(self, path: KeyPath) -> Any:
        entry = self.entry(key_of(path))
        return values.decode(entry.value) if isinstance(entry, ValueEntry) else None

    def rebuild(
        self, path: KeyPath, destination_for: DestinationFor = lambda *_: Destination()
    ) -> Pending:
        """Return a function that gives what was saved under `path`, in the structure it had."""
        entry = self.entry(key := key_of(path))
        if isinstance(entry, TensorEntry):
            return self._rebuild_tensor(key, entry, destination_for(path, entry))
        marker = None if entry is None else marker_of(entry)
        if entry is not None and marker is None:
            value = values.decode(entry.value)
            return lambda: value
        # Where ranks kept different keys, each gets its own back, if it had any.
        children = self._children[path]
        names = [name for name, is_own in children.items() if is_own] or list(children)
        items = {name: self.rebuild((*path, name), destination_for) for name in names}
        return lambda: _assembled(marker, {name: pending() for name, pending in items.items()})

    def deferred(self, path: KeyPath) -> Any:
        """Return what any rank saved under `path` as nested dicts, without reading any tensor."""
        if (entry := self.entry(key := key_of(path))) is None:
            return {name: self.deferred((*path, name)) for name in self._children[path]}
        if isinstance(entry, ValueEntry):
            return values.decode(entry.value)
        self._reader.check([ReadRequest(key, entry, [whole_box(entry.shape)])])
        dtype = self._reader.dtype_of(key, entry)
        fetch = functools.partial(self._reader.whole, key, entry, dtype)
        return Deferred(tuple(entry.shape), dtype, fetch)

    def _rebuild_tensor(self, key: str, entry: TensorEntry, destination: Destination) -> Pending:
        if (tensor := destination.tensor) is None:
            tensor = torch.empty(entry.shape, dtype=self._reader.dtype_of(key, entry), device="cpu")
        self.loader.add(key, entry, tensor, destination.cast_to)
        return lambda: tensor.numpy() if entry.is_numpy else tensor


def marker_of(entry: Entry) -> Mapping[str, Any] | None:
    """Return the marker of a list, tuple or sparse tensor whose parts have their own keys."""
    value = entry.value if isinstance(entry, ValueEntry) else None
    return value if isinstance(value, dict) and "of" in value else None


def _assembled(marker: Mapping[str, Any] | None, items: dict[Any, Any]) -> Any:
    if marker is None:
        return items
    if marker["of"] == "sparse":
        parts = items["indices"], items["values"], marker["size"]
        return torch.sparse_coo_tensor(*parts, check_invariants=True, is_coalesced=True)
    ordered = [items[index] for index in range(marker["size"])]
    return tuple(ordered) if marker["of"] == "tuple" else ordered
