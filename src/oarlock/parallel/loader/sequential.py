"""These kinds of epoch read a stream, or a dataset that is split already."""

import contextlib
from abc import abstractmethod
from collections import deque
from typing import Any

from oarlock.base.errors import ArgumentError
from oarlock.parallel.loader import agreement, columns
from oarlock.parallel.loader.epoch import Epoch, LoaderSetup
from oarlock.parallel.loader.mesh_sharder import MeshSharder
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.progress import EpochProgress
from oarlock.parallel.loader.randomness import seed_for
from oarlock.parallel.loader.readers import GlobalSamples, Read, SequentialReader
from oarlock.parallel.loader.sharder import GlobalBatch, LoadedBatch, LocalBatch
from oarlock.parallel.trees import leaves

# Ranks whose streams differ read this far ahead, to see whether they have the same samples.
_MOST_SAMPLES_AHEAD, _MOST_BYTES_AHEAD = 2**15, 2**28


class SequentialEpoch(Epoch):
    """Each rank reads its loader from the start, as one process would."""

    def __init__(
        self, setup: LoaderSetup, progress: EpochProgress, joins_samples: bool = False
    ) -> None:
        super().__init__(setup, progress)
        loader, collation = self._loader, self._collation
        is_custom = not (collation.is_default or collation.is_ready_made)
        packs = is_custom and (self._comm.size > 1 or joins_samples)
        setup.reader = setup.reader or SequentialReader(loader, not joins_samples, packs)
        seed = self._seed if loader.persistent_workers and progress.epoch else 0
        with self._randomness.in_force():
            self._reads = setup.reader.reads(self._keys, self._source_state, seed)
        self._ahead: deque[Read] = deque()
        self._has_ended = False
        if progress.position:
            self._replay(progress.position)

    def _replay(self, position: int) -> None:
        count = 0
        while count < position and not self._has_ended:
            self._pass(self._replayed())
            count += 1
        for _ in range(count, max(self._comm.gathered(count))):  # Other ranks had batches left.
            self._pass(None)
        self._check_replay("dataset")

    def _read(self) -> Read | None:
        return self._ahead.popleft() if self._ahead else self._fresh()

    def _fresh(self) -> Read | None:
        with self._randomness.in_force():
            read = next(self._reads, None)
        self._has_ended = read is None
        return read

    @abstractmethod
    def _replayed(self) -> Any:
        """Read a batch that was yielded before the save, and return what `_count` got for it."""


class StreamEpoch(SequentialEpoch):
    """Every rank reads the same stream, or is given the first rank's batches."""

    _follows_first = False

    def next(self) -> LoadedBatch | None:
        try:
            read = self._agreed()
        except Exception:
            self._count(None)
            raise
        if read is None:
            return None
        samples = None if read.pickles is None else GlobalSamples.of(read.pickles)
        whole = GlobalBatch(read.batch, samples, self._count(read.digests))
        return self._sharder.from_global(whole, self._collation, self._comm)

    def _replayed(self) -> Any:
        with contextlib.suppress(Exception):  # It also raised before the save.
            return (read := self._read()) and read.digests
        return None

    def _agreed(self) -> Read | None:
        if self._comm.size == 1:
            return self._read()
        reads: list[Read | None] = []

        def report() -> tuple[str, str]:
            reads.append(read := self._read())
            return digest(read and read.digests), digest(read and read.batch)

        of_samples, of_batches = zip(*self._comm.each(report), strict=True)
        if len(set(of_samples)) > 1 and not self._follows_first:
            self._comm.each(self._look_ahead)
            drawn = [x for each in (*reads, *self._ahead) if each for x in each.digests]
            agreement.check_same_stream(self._comm, drawn)
            self._follows_first = True
        is_same = len(set(of_samples)) == len(set(of_batches)) == 1
        return reads[0] if is_same else self._comm.first(reads[0])

    def _look_ahead(self) -> None:
        samples = size = 0
        while (
            samples < _MOST_SAMPLES_AHEAD and size < _MOST_BYTES_AHEAD and (read := self._fresh())
        ):
            self._ahead.append(read)
            samples += len(read.digests) or 1
            size += sum(getattr(each, "nbytes", 0) for each in leaves(read.batch))
            size += sum(map(len, read.pickles or ()))


class SplitEpoch(SequentialEpoch):
    """Each rank's loader yields its local batches already."""

    def __init__(self, setup: LoaderSetup, progress: EpochProgress) -> None:
        is_custom = not (setup.collation.is_default or setup.collation.is_ready_made)
        self._joins_samples = is_custom and isinstance(setup.sharder, MeshSharder)
        super().__init__(setup, progress, self._joins_samples)

    def next(self) -> LoadedBatch | None:
        try:
            if isinstance(self._sharder, MeshSharder) and self._joins_samples:
                loaded = self._of_all_samples(self._sharder)
            else:
                loaded = self._sharder.from_local(self._part, self._collation, self._comm, True)
        except Exception:
            self._count(None)
            raise
        if loaded is not None:
            self._count(None)
        return loaded

    def _replayed(self) -> None:
        with contextlib.suppress(Exception):  # It also raised before the save.
            self._read()

    def _part(self) -> LocalBatch | None:
        if (read := self._read()) is None:
            return None
        if self._comm.size == 1:
            return LocalBatch(read.batch, len(read.digests), columns.default_schema(read.batch))
        samples = None if read.pickles is None else GlobalSamples.of(read.pickles)
        schema = size = None
        if samples or self._collation.is_default or self._collation.is_ready_made:
            with contextlib.suppress(ArgumentError):  # The batch need not be taken apart.
                schema = self._collation.schema(read.batch, samples, None)
        if schema is not None:
            size = columns.count_samples(schema, read.batch)
        if size is None and not self._collation.is_ready_made:
            size = 0 if read.batch is None else len(read.digests)
        return LocalBatch(read.batch, size, schema)

    def _of_all_samples(self, sharder: MeshSharder) -> LoadedBatch | None:
        def report() -> tuple[list[bytes], list[str]] | None:
            if (read := self._read()) is None:
                return None
            if read.pickles is None:
                raise ArgumentError(
                    "collate_fn must see every rank's samples, and these cannot be pickled to be "
                    "sent. Make them of tensors, arrays and classes that can be imported."
                )
            return read.pickles, read.digests

        reports = self._comm.each(report)
        held = [reports[rank] for rank in sharder.holders([x and x[1] for x in reports])]
        if not any(held):
            return None
        samples = GlobalSamples.of([sample for each in held if each for sample in each[0]])
        seed = seed_for(self._seed, self._progress.position)
        batch = self._comm.agreed(lambda: self._collation.seeded(samples, seed))
        return sharder.from_global(GlobalBatch(batch, samples, seed), self._collation, self._comm)
