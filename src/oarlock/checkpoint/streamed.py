"""Streamed state is too large to hold twice, or lies in other processes, like a table's rows.

It is saved and loaded in parts, and each rank takes some of them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor


@dataclass(frozen=True)
class Deferred:
    """A deferred tensor is fetched only when it is about to be used."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def narrow(self, dim: int, start: int, length: int) -> "Deferred":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return Deferred(shape, self.dtype, lambda: self.fetch().narrow(dim, start, length))


def fetched(tensor: Tensor | Deferred) -> Tensor:
    return tensor.fetch() if isinstance(tensor, Deferred) else tensor


@runtime_checkable
class Streamed(Protocol):
    """All ranks finish each of these calls before any makes the next. Tensors are `Deferred`."""

    def flush(self) -> None:
        """Before a save, send on the updates that only this rank has."""

    def shard_to_save(self, position: int, size: int) -> Mapping[str, Any]: ...

    def mismatch(self, saved: Mapping[str, Any]) -> str | None:
        """Return why this saved state cannot be loaded, or None if it can."""

    def prepare_load(self, saved: Mapping[str, Any], position: int) -> None: ...

    def load_shard(self, saved: Mapping[str, Any], position: int, size: int) -> None: ...


def whole(streamed: Streamed) -> dict[str, Any]:
    """Fetch all of the state at once, for a file that is written in one piece."""
    streamed.flush()
    return {
        name: {field: fetched(each) for field, each in part.items()}
        for name, part in streamed.shard_to_save(0, 1).items()
    }
