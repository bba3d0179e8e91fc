"""A sharder decides which samples of a batch a rank needs, and what the rank makes of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from oarlock.parallel.loader import columns
from oarlock.parallel.loader.collation import Collation
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.readers import GlobalSamples


class GlobalBatch(NamedTuple):
    """The global batch is the one that one process would have made. Every rank has it."""

    batch: Any
    #: These are its samples, unless the dataset had it ready or the collation is the default.
    samples: GlobalSamples | None
    seed: int


class LocalBatch(NamedTuple):
    """A local batch holds the samples that one rank has read."""

    batch: Any
    #: The size is None if the batch does not show it.
    size: int | None
    schema: "columns.Schema | None"


class LoadedBatch(NamedTuple):
    batch: Any
    #: For plain batches, whose gradients must be weighted, these are the ranks' batch sizes.
    counts: Sequence[int] | None = None


class BatchSharder(Protocol):
    #: If this is true, a rank needs only the samples at its `positions`, collated separately.
    takes_local_batches: bool

    def positions(self, total: int) -> range: ...

    def from_global(
        self, whole: GlobalBatch, collation: Collation, comm: Communicator
    ) -> LoadedBatch: ...

    def from_local(
        self,
        read: Callable[[], LocalBatch | None],
        collation: Collation,
        comm: Communicator,
        is_split: bool,
    ) -> LoadedBatch | None:
        """Combine the ranks' local batches. Return None if no rank has one."""


def even_positions(total: int, rank: int, size: int) -> range:
    each, extra = divmod(total, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))
