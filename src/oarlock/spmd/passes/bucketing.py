"""Bucketing lets small tensors share a collective, whose latency they would otherwise each pay.

It runs while the partitioner writes a rank's program. The resharder puts the small values of one
`fetch` into one collective, so the two classes here decide what is fetched together.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from oarlock.spmd.graph_resharder import GraphResharder, Need, is_weight
from oarlock.spmd.placement import moves_between
from oarlock.spmd.sharding import ProgramSharding


class GatherQueue:
    """The queue holds the weights that a pass will gather, in the order in which it reads them."""

    def __init__(self, resharder: GraphResharder, sharding: ProgramSharding) -> None:
        self._resharder, self._sharding, self._queue = resharder, sharding, deque[Need]()

    def begin_pass(self, needs: Iterable[Need]) -> None:
        self._queue = deque(filter(self._is_gather, needs))

    def bucket_with(self, needs: Sequence[Need]) -> list[Need]:
        """If one of these weights must be gathered now, return all that fit in its bucket."""
        resharder, queue = self._resharder, self._queue
        if not any(each not in resharder and self._is_gather(each) for each in needs):
            return []
        room, bucket = self._sharding.bucket_bytes, []
        while queue and (
            queue[0] in resharder or resharder.nbytes(queue[0]) <= room or queue[0] in needs
        ):
            if (need := queue.popleft()) not in resharder:
                room -= resharder.nbytes(need)
                bucket.append(need)
        return bucket

    def _is_gather(self, need: Need) -> bool:
        return is_weight(need.value) and any(
            move.collective
            for move in moves_between(self._sharding.of_value(need.value), need.placements)
        )


class PendingGradients:
    """Gradients that are ready wait here, until there are enough to fill a bucket."""

    def __init__(self, resharder: GraphResharder, sharding: ProgramSharding) -> None:
        self._resharder, self._sharding = resharder, sharding
        self._needs: list[Need] = []
        self._nbytes = 0

    def add(self, need: Need) -> None:
        self._needs.append(need)
        as_computed = Need(need.value, self._sharding.of_value(need.value))
        self._nbytes += self._resharder.nbytes(as_computed)

    def is_full(self) -> bool:
        return self._nbytes >= self._sharding.bucket_bytes

    def flush(self) -> None:
        """Add the collectives that reduce the waiting gradients to the program."""
        self._resharder.fetch(self._needs)
        self._needs, self._nbytes = [], 0
