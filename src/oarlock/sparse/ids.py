"""These functions work on batches of ids, which are 1-d int64 tensors on the CPU, and on their
rows.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock._native import ids as native
from oarlock.base.errors import ArgumentError, ArgumentTypeError

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class IdIndex:
    """An index numbers ids 0, 1, 2... as they are added. Only one thread at a time may use it."""

    def __init__(self) -> None:
        self._native = native.Index()

    def __len__(self) -> int:
        return len(self._native)

    def find(self, ids: Tensor, adds: bool = False) -> Tensor:
        """Return the ids' positions.

        An absent id gets -1, or with `adds` the next free position.
        """
        positions = np.empty(len(ids), np.int64)
        self._native.find(ids.contiguous().numpy(), positions, adds)
        return torch.from_numpy(positions)

    def ids(self, start: int = 0, stop: int | None = None) -> Tensor:
        ids = np.empty((len(self) if stop is None else stop) - start, np.int64)
        self._native.read(start, ids)
        return torch.from_numpy(ids)


class ByIds(NamedTuple):
    """This holds a row for each of some distinct ids."""

    ids: Tensor
    rows: Tensor

    def at(self, places: Tensor) -> "ByIds":
        """Return the rows at those places, on the CPU, ready to be sent."""
        return ByIds(self.ids[places], self.rows.cpu().index_select(0, places))


def flat_ids(given: object) -> Tensor:
    if not isinstance(given, Tensor):
        hint = " In a program, use static.nn.sparse_embedding." * hasattr(given, "block")
        raise ArgumentTypeError(f"Ids are a tensor, not a {type(given).__name__}.{hint}")
    if type(given) is not Tensor and type(given).__torch_dispatch__ != Tensor.__torch_dispatch__:
        raise ArgumentTypeError(
            f"A SparseEmbedding needs its ids' values, which a {type(given).__name__} does not "
            "give. So to_static cannot capture one: use a plain loop, or a static program."
        )
    if given.is_floating_point() or given.is_complex():
        raise ArgumentTypeError(f"Ids are integers, not {given.dtype}.")
    return given.reshape(-1).to("cpu", torch.int64)


def as_id(number: object) -> int:
    """
    >>> as_id(2**64 - 4)
    -4
    """
    if not isinstance(number, Integral) or not -(2**63) <= int(number) < 2**64:
        raise ArgumentError(f"An id is an integer of 64 bits, not {number!r}.")
    return (int(number) + 2**63) % 2**64 - 2**63


def distinct(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return each id once, and the position of each given id among those. Nothing is sorted.

    >>> distinct(torch.tensor([7, -1, 7]))
    (tensor([ 7, -1]), tensor([0, 1, 0]))
    """
    places = (index := IdIndex()).find(ids, adds=True)
    return index.ids(), places


def add_rows(target: Tensor, positions: Tensor, source: Tensor, scale: float = 1.0) -> Tensor:
    """Do what `index_add_` does, which for narrow rows on a CPU takes several times as long."""
    has_plain_rows = target.is_cpu and target.stride()[1:] == (1,)
    if not (has_plain_rows and target.dtype is source.dtype is torch.float32):
        return target.index_add_(0, positions.to(target.device), source.to(target), alpha=scale)
    terms = source.detach() if source.stride(1) == 1 else source.detach().contiguous()
    native.add_rows(target.detach().numpy(), positions.contiguous().numpy(), terms.numpy(), scale)
    return target


def summed(parts: Sequence[ByIds]) -> ByIds:
    if len(parts) == 1:
        return parts[0]
    ids, places = distinct(torch.cat([each.ids for each in parts]))
    rows = torch.cat([each.rows for each in parts])
    return ByIds(ids, add_rows(rows.new_zeros(len(ids), *rows.shape[1:]), places, rows))


def uniforms(ids: Tensor, seed: int, width: int) -> Tensor:
    """Return `width` numbers between 0 and 1 for each id, which depend only on the id and
    the seed.
    """
    streams = _mixed(_mixed(ids.numpy().view(np.uint64) + _GOLDEN) ^ np.uint64(seed % 2**64))
    bits = _mixed(streams[:, None] + np.arange(1, width + 1, dtype=np.uint64) * _GOLDEN)
    return torch.from_numpy((bits >> np.uint64(41)).astype(np.float32)).add_(0.5).mul_(2**-23)


def places_by_server(ids: Tensor, servers: int) -> list[Tensor]:
    """Return the places of each server's ids.

    An id's server is the same in every process and release.
    """
    owners = _mixed(ids.numpy().view(np.uint64)) % np.uint64(servers)
    order = torch.from_numpy(owners.astype(np.uint16).argsort(kind="stable"))
    return list(order.split(np.bincount(owners.astype(np.intp), minlength=servers).tolist()))


def _mixed(x: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)  # type: ignore[no-any-return]
