"""Readers fetch and collate samples, in a loader's workers or in their place."""

import functools
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
    get_worker_info,
)

from oarlock.comm.error_barrier import portable
from oarlock.graph.guards.reachable import state_of
from oarlock.parallel._torch import set_worker_dataset
from oarlock.parallel.loader.packing import UNPICKLABLE, digest, packed
from oarlock.parallel.loader.randomness import (
    Generator,
    GlobalState,
    generators_in,
    seed_all,
    seed_for,
    undisturbed,
)
from oarlock.parallel.trees import leaves

_KEPT_SETTINGS = (
    *("num_workers", "pin_memory", "timeout", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


class GlobalSamples(NamedTuple):
    """This object provides what `collate_fn` takes, for a global batch."""

    total: int
    #: This returns the samples at some positions, as new objects that `collate_fn` may change.
    take: Callable[[Sequence[int]], Any]

    @staticmethod
    def of(pickles: Sequence[bytes]) -> "GlobalSamples":
        return GlobalSamples(len(pickles), lambda at: [pickle.loads(pickles[each]) for each in at])


class ReadTask(NamedTuple):
    """A task names the samples of one batch that a rank must read."""

    indices: Sequence[Any]
    #: A sample's augmentation depends only on its position in the batch and on the batch's seed,
    #: and so not on the rank or the worker that reads it.
    positions: Sequence[int]
    seed: int
    #: If this is true, the result is their batch, and otherwise each sample's pickle.
    collates: bool
    #: If this is true, the result is only a digest of each of their leaves.
    digests: bool = False


class IndexedReader:
    """This reader carries out tasks on a map-style dataset."""

    def __init__(self, loader: DataLoader[Any], dataset: Any) -> None:
        self.direct = _Tasks(dataset, loader.collate_fn)
        self._tasks = _Feed()
        self._loader = _like(loader, self.direct, sampler=self._tasks, collate_fn=_same)

    def results(self, tasks: Iterable[ReadTask]) -> Iterator[Any]:
        self._tasks.source = tasks
        return iter(self._loader)


class Read(NamedTuple):
    """This is one batch of a loader that is read from its start, as in one process."""

    batch: Any
    #: These are the samples' pickles, if they were asked for and can be made.
    pickles: list[bytes] | None
    #: There is one for each sample, or one for an item that is a batch itself.
    digests: list[str]


class SequentialReader:
    """This reader goes through a stream, or a split dataset, from its start."""

    def __init__(self, loader: DataLoader[Any], collates: bool, packs: bool) -> None:
        self._original, self._feed = loader, _Feed()
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._has_batches = loader.batch_sampler is not None
        collate = functools.partial(_read, loader.collate_fn, self._has_batches, collates, packs)
        #: Persistent workers are seeded again from it, or a resumed job could not repeat them.
        self._seed = torch.zeros((), dtype=torch.int64, device="cpu")
        dataset: Any = loader.dataset
        if self._is_stream:
            if loader.persistent_workers:
                dataset = _ReseededStream(dataset, self._seed.share_memory_())
            settings = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self._loader = _like(loader, dataset, collate_fn=collate, **settings)
        else:
            dataset = _ReseededItems(dataset, self._has_batches)
            self._loader = _like(loader, dataset, sampler=self._feed, collate_fn=collate)

    def reads(self, keys: Iterable[Any], source: torch.Tensor, seed: int) -> Iterator[Read]:
        """`source` is the state from which workers are seeded, unless `seed` is to replace it."""
        assert self._loader.generator is not None
        self._loader.generator.set_state(source)
        self._seed.fill_(seed)
        self._feed.source = ((seed and seed_for(seed, i), key) for i, key in enumerate(keys))
        return iter(self._loader)


def result_of(results: Iterator[Any]) -> Any:
    if isinstance(result := next(results), Exception):
        raise result
    return result


class _Feed:
    """This sampler's items are set anew for each epoch, so that workers can persist."""

    source: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)


class _Tasks(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset, self._collate = dataset, collate
        inner = dataset
        while type(inner) is Subset:
            inner = inner.dataset
        self._may_draw = type(inner) not in (list, tuple, range, torch.Tensor, TensorDataset)
        #: Samples are read together until that is seen to draw random numbers.
        self._reads_many = bool(getattr(inner, "__getitems__", None))
        self._found: list[Generator] | None = None

    def __getitem__(self, task: ReadTask) -> Any:
        try:
            return self._carry_out(task)
        except Exception as error:
            if get_worker_info() is None:
                raise
            sent = portable(error)
            sent.add_note(f"It was raised in a worker:\n{traceback.format_exc()}")
            return sent

    def samples(self, task: ReadTask) -> Any:
        if not self._may_draw:
            return _fetch(self.dataset, task.indices)
        with undisturbed(self._generators()):
            return self._seeded(task)

    def _carry_out(self, task: ReadTask) -> Any:
        if not task.indices:
            return None if task.collates else []
        samples = self.samples(task)
        if task.digests:
            return [digest(each) for each in leaves(samples)]
        if not task.collates:
            return _pickles(samples) if _are_separate(samples, task) else None
        if self._collate is default_collate:
            return default_collate(samples)
        with undisturbed(generators := [*generators_in({"collate_fn": self._collate}).values()]):
            seed_all(task.seed, generators)
            return self._collate(samples)

    def _generators(self) -> list[Generator]:
        if self._found is None:  # They are looked for late, as `worker_init_fn` may create them.
            self._found = [*generators_in({"dataset": self.dataset}).values()]
        return self._found

    def _seeded(self, task: ReadTask) -> Any:
        generators = self._generators()
        if self._reads_many:
            seed_all(task.seed, generators)
            before = _states(generators)
            samples = _fetch(self.dataset, task.indices)
            if _states(generators) == before or not _are_separate(samples, task):
                return samples
            self._reads_many = False
        samples = []
        for index, position in zip(task.indices, task.positions, strict=True):
            seed_all(seed_for(task.seed, position), generators)
            samples += _fetch(self.dataset, [index])
        return samples


class _ReseededItems(Dataset[Any]):
    def __init__(self, dataset: Any, has_batches: bool) -> None:
        self.dataset, self._has_batches = dataset, has_batches

    def __getitem__(self, task: tuple[int, Any]) -> Any:
        seed, key = task
        if seed:
            seed_all(seed, generators_in({"dataset": self.dataset}).values())
        return _fetch(self.dataset, key) if self._has_batches else self.dataset[key]


class _ReseededStream(IterableDataset[Any]):
    def __init__(self, dataset: Any, seed: torch.Tensor) -> None:
        self.dataset, self._seed = dataset, seed

    def __iter__(self) -> Iterator[Any]:
        if (seed := int(self._seed)) and (worker := get_worker_info()):
            seed_all(seed_for(seed, worker.id), generators_in({"dataset": self.dataset}).values())
        samples: Iterator[Any] = iter(self.dataset)
        return samples


def _like(loader: DataLoader[Any], dataset: Any, **settings: Any) -> DataLoader[Any]:
    settings = {"batch_size": None} | {x: getattr(loader, x) for x in _KEPT_SETTINGS} | settings
    start = functools.partial(_start_worker, dataset is not loader.dataset, loader.worker_init_fn)
    return DataLoader(dataset, generator=torch.Generator(), worker_init_fn=start, **settings)


def _start_worker(is_wrapped: bool, then: Callable[[int], None] | None, number: int) -> None:
    if is_wrapped and (worker := get_worker_info()):
        set_worker_dataset(worker.dataset.dataset)  # type: ignore[attr-defined]
    if then is not None:
        then(number)


def _read(collate: Any, has_batches: bool, collates: bool, packs: bool, data: Any) -> Read:
    is_list = has_batches and isinstance(data, list)
    digests = [digest(each) for each in data] if is_list else [digest(data)]
    pickles = _pickles(data) if packs and is_list else None
    # `default_convert` would turn a tuple of fields into a list, which might be of samples.
    is_left = collate is default_convert and not has_batches
    if pickles is not None and not collates:
        return Read(None, pickles, digests)
    return Read(data if is_left else collate(data), pickles, digests)


def _fetch(dataset: Any, indices: Sequence[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[each] for each in indices]


def _are_separate(samples: Any, task: ReadTask) -> bool:
    """Return whether the samples are a list. `__getitems__` may return them collated."""
    return isinstance(samples, list) and len(samples) == len(task.indices)


def _pickles(samples: Sequence[Any]) -> list[bytes] | None:
    try:
        return [packed(each) for each in samples]
    except UNPICKLABLE:
        return None


def _states(generators: Sequence[Generator]) -> str:
    return digest([GlobalState.now(), *map(state_of, generators)])


def _same(result: Any) -> Any:
    return result
