"""This module flattens a step's arguments and results into lists of leaves.

PyTorch's own function would take a dataclass or a tokenizer's batch for a single leaf.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, MutableMapping
from typing import Any

from oarlock.graph._torch import pytree


@dataclasses.dataclass
class _Opened:
    kind: type
    fields: dict[str, Any]


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Return the leaves, and a spec from which `pytree.tree_unflatten` rebuilds the types."""
    leaves, spec = pytree.tree_flatten(tree)
    return pytree.tree_flatten(_opened(tree)) if any(map(_is_record, leaves)) else (leaves, spec)


def _is_record(value: Any) -> bool:
    if isinstance(value, MutableMapping):
        with contextlib.suppress(Exception):  # It cannot be rebuilt from its items then.
            return bool(type(value)(dict(value)).keys() == value.keys())  # type: ignore[call-arg]
    return dataclasses.is_dataclass(value) and not isinstance(value, type | MutableMapping)


def _opened(tree: Any) -> Any:
    def one(leaf: Any) -> Any:
        if not _is_record(leaf):
            return leaf
        if isinstance(leaf, MutableMapping):
            return _Opened(type(leaf), _opened(dict(leaf)))
        slots = {each.name: getattr(leaf, each.name, None) for each in dataclasses.fields(leaf)}
        return _Opened(type(leaf), _opened(slots | getattr(leaf, "__dict__", {})))

    return pytree.tree_map(one, tree)


def _closed(values: Iterable[Any], context: Any) -> Any:
    kind, names = context
    if issubclass(kind, MutableMapping):
        return kind(dict(zip(names, values, strict=True)))
    record = object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(record, name, value)  # It may be frozen.
    return record


pytree.register_pytree_node(
    _Opened, lambda each: ([*each.fields.values()], (each.kind, tuple(each.fields))), _closed
)
