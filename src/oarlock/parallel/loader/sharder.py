"""Which samples of a batch a rank needs, and what it makes of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from oarlock.parallel.loader import columns
from oarlock.parallel.loader.collation import Collation
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.readers import Samples


class GlobalBatch(NamedTuple):
    """The batch that one process would have made. Every rank has it."""

    batch: Any
    #: What it was collated from, unless the dataset had it ready, or its collation is the default.
    samples: Samples | None
    seed: int


class LocalBatch(NamedTuple):
    """The batch of the samples that one rank has read."""

    batch: Any
    #: None if the batch does not show it.
    size: int | None
    schema: "columns.Schema | None"


class LoadedBatch(NamedTuple):
    batch: Any
    #: Of plain shares, whose gradients must be weighted: each rank's number of samples.
    counts: Sequence[int] | None = None


class BatchSharder(Protocol):
    #: Whether a rank can do with the samples at its `positions`, if they can be collated apart.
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
        """None if no rank has a part."""


def even_positions(total: int, rank: int, size: int) -> range:
    each, extra = divmod(total, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))
