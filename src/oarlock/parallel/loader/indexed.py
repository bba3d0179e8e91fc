"""This kind of epoch reads a map-style dataset."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from oarlock.parallel.loader import agreement, columns
from oarlock.parallel.loader.epoch import Epoch, LoaderSetup, is_pytorchs
from oarlock.parallel.loader.order import SampleOrder
from oarlock.parallel.loader.progress import EpochProgress
from oarlock.parallel.loader.randomness import Randomness, seed_for
from oarlock.parallel.loader.readers import GlobalSamples, IndexedReader, ReadTask, result_of
from oarlock.parallel.loader.sharder import GlobalBatch, LoadedBatch, LocalBatch, even_positions

# Swapping random states and comparing orders cost as much as drawing many batches of indices.
_INDEX_BATCHES_AT_A_TIME = 256


class IndexedEpoch(Epoch):
    """Each rank reads only its own samples."""

    def __init__(self, setup: LoaderSetup, progress: EpochProgress) -> None:
        super().__init__(setup, progress)
        loader, comm = self._loader, self._comm
        # A user's sampler may follow the training, so it is asked no earlier than in one process.
        is_fixed = all(map(is_pytorchs, agreement.samplers_of(loader)))
        at_a_time = _INDEX_BATCHES_AT_A_TIME if is_fixed else 1
        self._order = SampleOrder(self._keys, self._randomness, comm, at_a_time)
        self._order.fill(1)
        forked_from = self._randomness.state
        if not loader.num_workers:
            progress.collation = progress.collation or Randomness(forked_from)
            progress.forked_from = forked_from
        if comm.size > 1 and not setup.is_compared and self._order.coming:
            agreement.check_same_samples(comm, loader, [*itertools.chain(*self._order.coming)])
            setup.is_compared = True
        for _ in range(progress.position):
            self._order.fill(1)
            if not self._order.coming:
                break
            self._pass(self._order.coming.popleft())
        self._check_replay("sampler")
        self._collation.resume(progress.collation_generators)
        self._takes_local_batches = self._collation.is_default and self._sharder.takes_local_batches
        self._is_alone = comm.size == 1 and (loader.num_workers > 0 or self._collation.is_default)
        self._asked = progress.position
        self._reader = setup.reader = setup.reader or IndexedReader(loader, loader.dataset)
        self._order.fill(setup.prefetched)
        self._results = self._reader.results(self._tasks())

    def next(self) -> LoadedBatch | None:
        self._order.fill(self._setup.prefetched + 1)
        if not self._order.coming:
            return None
        # The reader must be asked once for each batch, whatever becomes of it.
        try:
            result, error = result_of(self._results), None
        except Exception as raised:
            result, error = None, raised
        seed = self._count(indices := self._order.coming.popleft())

        def read() -> Any:
            if error is not None:
                raise error
            return result

        def read_local() -> LocalBatch | None:
            batch, size = read(), len(self._sharder.positions(len(indices)))
            return LocalBatch(batch, size, columns.default_schema(batch)) if size else None

        if indices and self._takes_local_batches:
            return self._sharder.from_local(read_local, self._collation, self._comm, is_split=False)
        if indices and self._is_alone:
            return self._sharder.from_global(
                GlobalBatch(read(), None, seed), self._collation, self._comm
            )
        samples = self._exchanged(self._comm.each(read), indices, seed)
        batch = self._comm.agreed(lambda: self._collated(samples, seed))
        return self._sharder.from_global(
            GlobalBatch(batch, samples, seed), self._collation, self._comm
        )

    def _tasks(self) -> Iterator[ReadTask]:
        while (ahead := self._asked - self._progress.position) < len(self._order.coming):
            indices, seed = self._order.coming[ahead], seed_for(self._seed, self._asked)
            positions = even_positions(len(indices), self._comm.rank, self._comm.size)
            positions = (
                self._sharder.positions(len(indices)) if self._takes_local_batches else positions
            )
            self._asked += 1
            collates = bool(indices) and (self._takes_local_batches or self._is_alone)
            yield ReadTask(indices[positions.start : positions.stop], positions, seed, collates)

    def _exchanged(
        self, by_rank: Sequence[Any], indices: Sequence[Any], seed: int
    ) -> GlobalSamples:
        if None not in by_rank:
            return GlobalSamples.of(list(itertools.chain.from_iterable(by_rank)))

        # Samples that cannot be sent, or that the dataset only gives collated, are read by all.
        def take(positions: Sequence[int]) -> Any:
            task = ReadTask([indices[each] for each in positions], positions, seed, collates=False)
            return self._reader.direct.samples(task)

        return GlobalSamples(len(indices), take)

    def _collated(self, samples: GlobalSamples, seed: int) -> Any:
        if self._loader.num_workers or self._progress.collation is None:
            return self._collation.seeded(samples, seed)
        with self._progress.collation.in_force():
            return self._collation(samples)
