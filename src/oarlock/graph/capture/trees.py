"""This module flattens a step's arguments and results into lists of leaves.

PyTorch's own function would take a dataclass or a tokenizer's batch for a single leaf.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from torch import Tensor
from torch.types import py_sym_types

from oarlock.graph._torch import pytree


@dataclasses.dataclass
class _Opened:
    kind: type
    fields: dict[str, Any]


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Return the leaves, and a spec from which `pytree.tree_unflatten` rebuilds the types."""
    leaves, spec = pytree.tree_flatten(tree)
    return pytree.tree_flatten(_opened(tree)) if any(map(_is_record, leaves)) else (leaves, spec)


def flatten_objects(tree: Any, is_old: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    """Flatten new objects of Python's classes too, such as a cache of keys and values.

    One that is met again stays a leaf, since a rebuilt tree would have two of it.
    """
    met: set[int] = set()

    def opens(value: Any) -> bool:
        is_new = not (id(value) in met or is_old(value))
        met.add(id(value))
        return (is_new and _has_only_attributes(value)) or _is_record(value)

    return pytree.tree_flatten(_opened(tree, opens))


def distinct_tensors(leaves: Iterable[Any]) -> list[Tensor]:
    """Return the tensors in order. One that is returned twice is one result."""
    return [*{id(each): each for each in leaves if isinstance(each, Tensor)}.values()]


def _has_only_attributes(value: Any) -> bool:
    has_slots = any(vars(each).get("__slots__") for each in type(value).__mro__)
    kind: Any = type(value)
    is_pythons = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    is_special = callable(value) or isinstance(value, (MutableMapping, *py_sym_types))
    return is_pythons and not (has_slots or is_special)


def _is_record(value: Any) -> bool:
    if isinstance(value, MutableMapping):
        with contextlib.suppress(Exception):  # It cannot be rebuilt from its items then.
            return bool(type(value)(dict(value)).keys() == value.keys())  # type: ignore[call-arg]
    return dataclasses.is_dataclass(value) and not isinstance(value, type | MutableMapping)


def _opened(tree: Any, opens: Callable[[Any], bool] = _is_record) -> Any:
    def one(leaf: Any) -> Any:
        if not opens(leaf):
            return leaf
        if isinstance(leaf, MutableMapping):
            return _Opened(type(leaf), _opened(dict(leaf), opens))
        fields = dataclasses.fields(leaf) if dataclasses.is_dataclass(leaf) else ()
        slots = {each.name: getattr(leaf, each.name, None) for each in fields}
        return _Opened(type(leaf), _opened(slots | getattr(leaf, "__dict__", {}), opens))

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
