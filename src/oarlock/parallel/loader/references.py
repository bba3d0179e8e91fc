"""This module finds what a dataset, a sampler or a `collate_fn` refers to, without running it."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from oarlock.parallel.rng.functions import names_in

_MOST_VALUES, _MOST_ITEMS, _DEEPEST = 2000, 32, 6
_METHODS = ("__iter__", "__getitem__", "__getitems__", "__call__")


class Reference(NamedTuple):
    #: The path is the same in every process that runs the script.
    path: str
    value: Any
    holder: Any


def references(roots: Mapping[str, Any]) -> Iterator[Reference]:
    """Yield the roots and their attributes, closures and globals, nearest first, up to a limit."""
    pending = deque((Reference(name, each, None), 0) for name, each in roots.items())
    seen: dict[int, Any] = {}
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        found, depth = pending.popleft()
        if not isinstance(found.value, int | float | str | None):
            if id(found.value) in seen:
                continue
            seen[id(found.value)] = found.value
        yield found
        for name, each in _held_by(found.value) if depth < _DEEPEST else ():
            pending.append((Reference(f"{found.path}.{name}", each, found.value), depth + 1))


def _held_by(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell has not been assigned yet.
                yield name, cell.cell_contents
        known = value.__globals__
        yield from ((name, known[name]) for name in names_in(value.__code__) if name in known)
        yield from enumerate(value.__defaults__ or ())
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), ("function", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("function", value.func), *enumerate(value.args), *value.keywords.items())
    elif type(value) in (list, tuple, dict):
        if len(value) <= _MOST_ITEMS:
            yield from value.items() if isinstance(value, dict) else enumerate(value)
    elif not isinstance(value, type | types.ModuleType | Tensor) and hasattr(value, "__dict__"):
        yield from list(vars(value).items())
        methods = ((name, getattr(type(value), name, None)) for name in _METHODS)
        yield from ((name, x) for name, x in methods if isinstance(x, types.FunctionType))
