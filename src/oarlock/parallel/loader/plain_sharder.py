"""This sharder gives each rank its local batch as plain values, for `DataParallel` and ZeRO."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.parallel.loader import columns
from oarlock.parallel.loader.collation import Collation
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.randomness import seed_for
from oarlock.parallel.loader.readers import GlobalSamples
from oarlock.parallel.loader.sharder import GlobalBatch, LoadedBatch, LocalBatch, even_positions


class PlainSharder:
    """Each rank gets consecutive samples, divided as evenly as possible."""

    takes_local_batches = True

    def positions(self, total: int) -> range:
        return even_positions(total, world.get_rank(), world.get_world_size())

    def from_global(
        self, whole: GlobalBatch, collation: Collation, comm: Communicator
    ) -> LoadedBatch:
        batch, samples, _ = whole
        if comm.size == 1 or batch is None:
            return LoadedBatch(collation.finished(batch))
        schema = collation.schema(batch, samples, comm)
        total = None if schema is None else columns.count_samples(schema, batch)
        if schema is not None and total is not None and columns.can_be_sliced(schema):
            counts = [len(even_positions(total, rank, comm.size)) for rank in range(comm.size)]
            own = columns.sliced(schema, batch, self.positions(total))
            return LoadedBatch(collation.finished(own), counts)
        if samples is None:
            raise ArgumentError(
                "To be sharded, each tensor of a batch that the dataset makes must have one entry "
                "for each sample in dim 0. Or yield samples, and give the loader a batch_size."
            )
        return self._collated_apart(whole, samples, schema, total, collation, comm)

    def from_local(
        self,
        read: Callable[[], LocalBatch | None],
        collation: Collation,
        comm: Communicator,
        is_split: bool,
    ) -> LoadedBatch | None:
        parts: list[LocalBatch | None] = []

        def report() -> tuple[bool, int | None]:
            parts.append(part := read())
            return (False, 0) if part is None else (True, part.size)

        has_part, counts = zip(*comm.each(report), strict=True)
        if not any(has_part):
            return None
        own, source = parts[0], has_part.index(True)
        batch = own and own.batch
        if not all(has_part):

            def empty_batch() -> Any:
                return collation.emptied(batch, own.schema) if own and comm.rank == source else 0

            empty = comm.each(empty_batch)[source]
            batch = batch if own else empty
        is_known = comm.size > 1 and None not in counts
        return LoadedBatch(collation.finished(batch), counts if is_known else None)

    def _collated_apart(
        self,
        whole: GlobalBatch,
        samples: GlobalSamples,
        schema: "columns.Schema | None",
        total: int | None,
        collation: Collation,
        comm: Communicator,
    ) -> LoadedBatch:
        """Collate each rank's samples separately, as a count or an offset holds only for those."""
        positions, batches = self.positions(samples.total), []
        drops_samples = total is not None and total < samples.total

        def collate() -> tuple[int, list[float] | None]:
            try:
                batch = collation.aside(samples, positions, seed_for(whole.seed, positions.start))
            except Exception:
                if positions and not drops_samples:
                    raise
                batch = None  # The rank is left with no samples, which one process never was.
            batches.append(collation.emptied(whole.batch, schema) if batch is None else batch)
            if schema is None:
                return 0 if batch is None else len(positions), None
            count = columns.count_samples(schema, batches[0])
            count = 0 if batch is None else len(positions) if count is None else count
            return count, _numbers(columns.summaries(schema, batches[0]))

        counts, numbers = zip(*comm.each(collate), strict=True)
        batch, own = batches[0], counts[comm.rank]
        if schema is not None and total == sum(counts) and _add_up(numbers, schema, whole.batch):
            # They are counts that padding does not change, so it can be the whole batch's.
            start = sum(counts[: comm.rank])
            with contextlib.suppress(LookupError):
                batch = columns.repadded(schema, batch, whole.batch, range(start, start + own))
        return LoadedBatch(collation.finished(batch), counts)


def _numbers(values: Sequence[Any]) -> list[float] | None:
    kinds = int | float | np.number | Tensor
    are_numbers = all(isinstance(each, kinds) and not getattr(each, "ndim", 0) for each in values)
    return [float(each) for each in values] if are_numbers else None


def _add_up(by_rank: Sequence[list[float] | None], schema: "columns.Schema", whole: Any) -> bool:
    totals = _numbers(columns.summaries(schema, whole))
    if totals is None or any(each is None for each in by_rank):
        return False
    return bool(np.allclose(np.sum(np.array(by_rank), axis=0), totals, rtol=1e-6, atol=0))
