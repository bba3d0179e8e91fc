"""These checks tell ranks that have the same data in other orders from ranks with other data."""

import copy
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from oarlock.base.errors import ArgumentError, CollectiveMismatchError
from oarlock.base.words import name_ranks
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.readers import IndexedReader, ReadTask, result_of

_SAMPLES_COMPARED, _REPEATS = 4, 16
_DATA = (type(None), int, float, str, bytes, range, PurePath, Tensor, np.ndarray)
_IF_PER_RANK = "If each rank has its own data, pass is_dataset_splitted=True."


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Return the loader's batch sampler and sampler, and the samplers that they wrap."""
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


def check_same_indices(comm: Communicator, drawn: Sequence[Hashable]) -> None:
    """Raise unless all ranks draw from the same samples, so that rank 0's order loses none.

    Data that is split among ranks overlaps only by the few samples that even out the parts. Two
    draws from the same data overlap by more than half, even with replacement.
    """
    first = comm.first(drawn)
    common = len(set(first) & set(drawn))
    is_same = Counter(first) == Counter(drawn) or common >= max(comm.size, len(drawn) / 3)
    _refuse_unless(is_same, comm, "sampler")


def check_same_stream(comm: Communicator, digests: Sequence[str]) -> None:
    """Raise unless the ranks' streams have the very same samples, in whatever order.

    An overlap proves nothing here, as different data may well have equal samples.
    """
    content = digest(sorted(digests))
    _refuse_unless(content == comm.first(content), comm, "dataset")


def _refuse_unless(is_same: bool, comm: Communicator, source: str) -> None:
    if odd := [rank for rank, each in enumerate(comm.gathered(is_same)) if not each]:
        raise CollectiveMismatchError(
            f"The {source} gives {name_ranks(odd)} other samples than rank 0, so sharding its "
            f"batches would lose some. {_IF_PER_RANK} Otherwise seed it alike on all ranks."
        )


def check_same_samples(comm: Communicator, loader: DataLoader[Any], drawn: Sequence[Any]) -> None:
    """Raise if some of these indices give the ranks different samples, and not by chance."""
    places = np.linspace(0, len(drawn) - 1, min(len(drawn), _SAMPLES_COMPARED), dtype=int)
    tasks = [ReadTask([drawn[each]], [0], 0, collates=False, digests=True) for each in places]
    dataset = loader.dataset
    if not loader.num_workers and _holds_only_data(dataset):
        dataset = _scratch_copy(dataset)

    def read(times: int) -> list[list[list[str] | None]]:
        """Return the digests of the leaves, for each sample and each time that it is read."""
        results = IndexedReader(loader, dataset).results(x for x in tasks for _ in range(times))

        def reading() -> list[str] | None:
            try:
                return list(result_of(results))
            except Exception:  # The error is raised when its batch is due.
                return None

        return [[reading() for _ in range(times)] for _ in tasks]

    if len(set(comm.each(lambda: digest(read(1))))) == 1:
        return
    # Augmentation may draw from a generator that cannot be seeded.
    if any(map(_differ_steadily, zip(*comm.each(lambda: read(_REPEATS)), strict=True))):
        raise CollectiveMismatchError(
            "The ranks' datasets have different samples at the same index, so sharding the batches "
            f"would lose some. {_IF_PER_RANK} Otherwise make it alike on all ranks: seed them "
            "before you generate or split it."
        )


def _differ_steadily(by_rank: Sequence[Sequence[Any]]) -> bool:
    """Return whether a sample has a leaf that is constant on each rank, but differs between two."""
    if any(None in each or len({*map(len, each)}) > 1 for each in by_rank):
        return False
    # These are the values that each leaf took on each rank.
    values = [[set(leaf) for leaf in zip(*readings, strict=True)] for readings in by_rank]
    steady = [each for each in zip(*values, strict=False) if all(len(x) == 1 for x in each)]
    return len({*map(len, values)}) > 1 or any(len(set.union(*each)) > 1 for each in steady)


def _holds_only_data(value: Any, depth: int = 0) -> bool:
    """Return whether it can be copied. A copy would share an open file, and disturb it."""
    if depth > 8 or hasattr(value, "__del__"):
        return False
    if isinstance(value, Dataset):
        if isinstance(value, list | tuple | dict) or any(getattr(value, "__slots__", ())):
            return False
        return all(_holds_only_data(each, depth + 1) for each in vars(value).values())
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_holds_only_data(each, depth + 1) for each in itertools.islice(items, 8))
    return isinstance(value, _DATA)


def _scratch_copy(value: Any) -> Any:
    """Return a copy, which can be read without changing the dataset's caches and counters."""
    if not isinstance(value, Dataset):
        return copy.copy(value) if isinstance(value, list | set | dict) else value
    twin = object.__new__(type(value))
    vars(twin).update({name: _scratch_copy(each) for name, each in vars(value).items()})
    return twin
