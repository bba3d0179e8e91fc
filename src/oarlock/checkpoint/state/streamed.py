"""State that is too large to hold twice, or that lies in other processes, such as a table's rows.

It is saved and loaded in parts, of which the ranks each take a share.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor


@dataclass(frozen=True)
class Deferred:
    """A tensor that is fetched when its turn comes."""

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
    """All ranks finish each call before any makes the next. Saved tensors are `Deferred`."""

    def flush(self) -> None:
        """Before a save: hands in what only this rank knows."""

    def shard_to_save(self, position: int, size: int) -> Mapping[str, Any]: ...

    def mismatch(self, saved: Mapping[str, Any]) -> str | None:
        """Why it cannot be loaded, if so."""

    def prepare_load(self, saved: Mapping[str, Any], position: int) -> None: ...

    def load_shard(self, saved: Mapping[str, Any], position: int, size: int) -> None: ...


def whole(streamed: Streamed) -> dict[str, Any]:
    """All of it at once, for a file that is written in one piece."""
    streamed.flush()
    return {
        name: {field: fetched(each) for field, each in part.items()}
        for name, part in streamed.shard_to_save(0, 1).items()
    }
