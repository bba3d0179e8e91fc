"""These ranges show in PyTorch's profiler. While none is running, none of them is made."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch.profiler import record_function

from oarlock.base._torch import is_profiling

_NO_RANGE = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context that a running profiler shows as `oarlock::name`."""
    return record_function(f"oarlock::{name}") if is_profiling() else _NO_RANGE


def module_ranges(phase: str, module: str) -> tuple[str, ...]:
    """Name the ranges of a module's forward or backward, from the outermost module inwards.

    >>> module_ranges("forward", "layers.0"), module_ranges("forward", "")
    (('forward layers', 'forward layers.0'), ())
    """
    parts = module.split(".") if module else []
    return tuple(f"{phase} {'.'.join(parts[: depth + 1])}" for depth in range(len(parts)))


class NestedRanges:
    """This keeps ranges open for code that has no block of its own to put them around."""

    def __init__(self) -> None:
        self._open: list[tuple[str, contextlib.AbstractContextManager[Any]]] = []

    def move_to(self, names: Sequence[str]) -> None:
        """Leave open exactly these, of which the first is outermost. Those that are stay so."""
        while [name for name, _ in self._open] != [*names[: len(self._open)]]:
            self._open.pop()[1].__exit__(None, None, None)
        for name in names[len(self._open) :]:
            (opened := profiled(name)).__enter__()
            self._open.append((name, opened))
