"""Where each rank has updated only its rows of a weight, these all-gathers make it whole again."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.comm.transport import Transport
from oarlock.spmd import collectives
from oarlock.spmd.placement import Split


class UpdatedRows(NamedTuple):
    """This rank has updated `own`, which is its piece of `stored` along that mesh axis."""

    own: Tensor
    stored: Tensor
    axis: int
    split: Split


class UpdateGathers:
    """A gather writes straight into the weight, in the background if its transport can."""

    def __init__(self, groups: Sequence[Transport], bucket_bytes: int) -> None:
        self._groups, self._bucket_bytes = groups, bucket_bytes
        self._buckets: dict[tuple[int, torch.dtype], list[UpdatedRows]] = defaultdict(list)
        self._sizes: dict[tuple[int, torch.dtype], int] = defaultdict(int)
        self._started: list[Any] = []

    def add(self, rows: UpdatedRows) -> None:
        kind, nbytes = (rows.axis, rows.stored.dtype), rows.stored.nbytes
        if nbytes >= self._bucket_bytes * collectives.UNBUCKETED_FRACTION:
            self._start([rows])
            return
        self._buckets[kind].append(rows)
        self._sizes[kind] += nbytes
        if self._sizes[kind] >= self._bucket_bytes:
            del self._sizes[kind]
            self._start(self._buckets.pop(kind))

    def finish(self) -> None:
        for kind in [*self._buckets]:
            self._start(self._buckets.pop(kind))
        self._wait()

    def _start(self, bucket: Sequence[UpdatedRows]) -> None:
        if bucket[1:]:  # it is packed into memory of its own, of which the plan allows for one
            self._wait()
        own, stored, axes, splits = zip(*bucket, strict=True)
        group = self._groups[axes[0]]
        started = collectives.all_gather(
            group=group, tensors=own, splits=splits, into=stored, sync=not group.overlaps
        )
        self._started += [started] * group.overlaps

    def _wait(self) -> None:
        while self._started:
            collectives.wait(self._started.pop(0))
