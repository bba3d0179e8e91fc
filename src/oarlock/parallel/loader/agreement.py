"""Tells ranks that have drawn the same data in other orders from ranks that have other data."""

import types
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from oarlock.base.errors import ArgumentError, CollectiveMismatchError
from oarlock.base.words import name_ranks
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.peers import Peers
from oarlock.parallel.loader.references import names_in, references
from oarlock.parallel.trees import leaves

_ENTRIES_COMPARED, _REPEATS = 8, 16
_IF_PER_RANK = "If each rank has its own data, pass is_dataset_splitted=True."


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Its batch sampler and sampler, and those that they wrap."""
    found = [each for each in (loader.batch_sampler, loader.sampler) if each is not None]
    for sampler in found:
        for inner in (getattr(sampler, name, None) for name in ("sampler", "batch_sampler")):
            if inner is not None and not any(inner is each for each in found):
                found.append(inner)
    return found


def refuse_distributed_sampler(loader: DataLoader[Any]) -> None:
    if any(isinstance(x, DistributedSampler) and x.num_replicas > 1 for x in samplers_of(loader)):
        raise ArgumentError(
            "The loader has a DistributedSampler, so its batches would be sharded twice. "
            "Remove the sampler, or pass is_dataset_splitted=True."
        )


def check_same_indices(peers: Peers, drawn: Sequence[Hashable]) -> None:
    """Raises unless all ranks draw from the same samples, so that the first's order loses none.

    Data that is dealt out to ranks overlaps only by the few samples that even out the shares. Two
    draws from the same data overlap by more than half, even with replacement.
    """
    first = peers.first(drawn)
    common = len(set(first) & set(drawn))
    is_same = Counter(first) == Counter(drawn) or common >= max(peers.size, len(drawn) / 3)
    _refuse_unless(is_same, peers, "sampler")


def check_same_stream(peers: Peers, digests: Sequence[str]) -> None:
    """Raises unless the ranks' streams have the very same samples, in whatever order.

    An overlap proves nothing here, as different data may well have equal samples.
    """
    content = digest(sorted(digests))
    _refuse_unless(content == peers.first(content), peers, "dataset")


def _refuse_unless(is_same: bool, peers: Peers, source: str) -> None:
    if odd := [rank for rank, each in enumerate(peers.gathered(is_same)) if not each]:
        raise CollectiveMismatchError(
            f"The {source} gives {name_ranks(odd)} other samples than rank 0, so sharding its "
            f"batches would lose some. {_IF_PER_RANK} Otherwise seed it alike on all ranks."
        )


def outline(dataset: Any) -> str | None:
    """A digest of what it holds, made without reading it; None if its code asks for a rank."""
    parts = []
    for _, value, _ in references({"dataset": dataset}):
        if isinstance(value, types.FunctionType):
            texts = (x for x in value.__code__.co_consts if isinstance(x, str) and x.isupper())
            if any("rank" in x.lower() for x in (*names_in(value.__code__), *texts)):
                return None
        elif isinstance(value, int | float | str | range):
            parts.append(repr(value))
        elif type(value) in (list, tuple, Tensor, np.ndarray) and getattr(value, "ndim", None) != 0:
            step = len(value) // _ENTRIES_COMPARED + 1
            if not getattr(value, "is_sparse", False):
                parts.append(digest([len(value), *value[::step]]))
    return digest(parts)


def check_same_samples(peers: Peers, read: Callable[[int], list[Any]]) -> None:
    """Raises if the same indices give the ranks other samples, and not by chance.

    `read(times)` reads some samples so many times.
    """

    def digests(times: int) -> list[list[str]]:
        return [[digest(leaf) for leaf in leaves(each)] for each in read(times)]

    if len(set(peers.each(lambda: digest(digests(1))))) == 1:
        return
    by_rank = peers.each(lambda: digests(_REPEATS))
    if any(len({*map(len, readings)}) > 1 for readings in by_rank):
        return
    # For each rank and each leaf, the values that it took.
    values = [[set(leaf) for leaf in zip(*readings, strict=True)] for readings in by_rank]
    steady = [each for each in zip(*values, strict=False) if all(len(x) == 1 for x in each)]
    if len({*map(len, values)}) > 1 or any(len(set.union(*each)) > 1 for each in steady):
        raise CollectiveMismatchError(
            "The ranks' datasets have different samples at the same index, so sharding the batches "
            f"would lose some. {_IF_PER_RANK} Otherwise make it alike on all ranks: seed them "
            "before you generate or split it."
        )
