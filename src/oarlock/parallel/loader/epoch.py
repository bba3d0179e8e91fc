"""Every kind of epoch draws random numbers as PyTorch's loader would, and counts its batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from oarlock.base.errors import UsageError
from oarlock.parallel.loader.collation import Collation
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.progress import EpochProgress
from oarlock.parallel.loader.randomness import Randomness, seed_for
from oarlock.parallel.loader.sharder import BatchSharder, LoadedBatch
from oarlock.parallel.loader.threads import generators_in_force


@dataclass
class LoaderSetup:
    """All epochs of a loader share this setup."""

    loader: DataLoader[Any]
    sharder: BatchSharder
    collation: Collation
    comm: Communicator
    is_split: bool
    #: This is the largest number of batches that any rank's workers prefetch.
    prefetched: int
    #: This is true once the ranks' datasets are known to have the same samples.
    is_compared: bool = False
    #: The reader is kept so that its workers can persist.
    reader: Any = None


def is_indexed(loader: DataLoader[Any], is_split: bool) -> bool:
    """Return whether a rank can read its own samples of a batch without reading the others."""
    has_indices = not isinstance(loader.dataset, IterableDataset)
    return has_indices and loader.batch_sampler is not None and not is_split


def is_pytorchs(sampler: Any) -> bool:
    return type(sampler).__module__.startswith("torch.") or isinstance(sampler, Sequence)


class Epoch(ABC):
    def __init__(self, setup: LoaderSetup, progress: EpochProgress) -> None:
        self._setup, self._progress = setup, progress
        self._loader, self._comm, self._sharder = setup.loader, setup.comm, setup.sharder
        self._collation = setup.collation
        self._randomness = progress.order = Randomness(progress.start)
        self._digest = ""
        loader = self._loader
        has_old_workers = loader.persistent_workers and progress.epoch > 0
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        source = loader.generator
        if source is None or source is torch.default_generator:
            source = generators_in_force()[0]
        is_as_loader = progress.begun_at_version > 1 or not is_indexed(loader, setup.is_split)
        # These are a DataLoader's own draws, in its order.
        with self._randomness.in_force():
            self._keys = iter(sampler) if is_as_loader else iter(())
            self._source_state = source.get_state()
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source))
            if is_as_loader and has_old_workers:
                source.set_state(self._source_state)
            elif loader.num_workers or not is_as_loader:
                self._keys = iter(sampler)
        self._seed = seed_for(seed, progress.epoch)

    @abstractmethod
    def next(self) -> LoadedBatch | None:
        """Return the next batch, or None at the end.

        All ranks raise an error together, and the next call goes on with the following batch.
        """

    def _pass(self, drawn: Any) -> None:
        self._digest = digest([self._digest, drawn])

    def _count(self, drawn: Any) -> int:
        """Count a batch, and return its seed."""
        self._pass(drawn)
        self._progress.position += 1
        self._progress.digest = self._digest
        return seed_for(self._seed, self._progress.position - 1)

    def _check_replay(self, source: str) -> None:
        if not self._progress.position:
            return
        if not all(self._comm.gathered(self._progress.digest in (None, self._digest))):
            raise UsageError(
                f"The {source} does not repeat the {self._progress.position} batches that it gave "
                "before the loader was saved, so resuming would skip some samples and repeat "
                "others. Have it draw from a global generator, from one that it keeps as an "
                "attribute, or from a seed and set_epoch."
            )
