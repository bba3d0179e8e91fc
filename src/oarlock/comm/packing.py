"""These collectives take several tensors at once, each of which is divided among the ranks.

A transport wants one buffer, with each rank's pieces side by side. A single tensor whose pieces lie
so already is its own buffer, and nothing is copied. Anything else is copied once, with one copy for
each tensor if the pieces are even.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.task import ChainedTask, CommTask
from oarlock.comm.transport import Transport


class DividedTensor(NamedTuple):
    """Each rank's piece of this tensor is a run of `dim`, of the length given for that rank."""

    whole: Tensor
    dim: int
    lengths: Sequence[int]

    def numels(self) -> list[int]:
        shape = self.whole.shape
        rest = math.prod(shape[: self.dim]) * math.prod(shape[self.dim + 1 :])
        return [rest * each for each in self.lengths]

    def is_packed(self) -> bool:
        """Tell whether the pieces are contiguous, and follow each other in memory."""
        return self.whole.is_contiguous() and math.prod(self.whole.shape[: self.dim]) == 1

    def stacked(self, first: int, count: int) -> Tensor:
        """View the equally long pieces of `count` ranks, with the ranks as dim 0."""
        run, length = self.whole, self.lengths[first]
        if count < len(self.lengths):
            run = run.narrow(self.dim, sum(self.lengths[:first]), count * length)
        if self.is_packed():
            return run.view(count, run.numel() // count)
        return torch.unflatten(run, self.dim, (count, length)).movedim(self.dim, 0)


def all_gather(
    group: Transport, pieces: Sequence[Tensor], wholes: Sequence[DividedTensor], sync: bool
) -> CommTask:
    """Fill each of `wholes` from the ranks' `pieces`, which may be views of them."""
    pack = _Pack(wholes)
    if len(pieces) == 1:
        own = pieces[0].reshape(-1)
    else:
        own = torch.cat([each.reshape(-1) for each in pieces], out=pack.row(group.rank))
    if pack.is_even:
        return pack.unpacked_after(group.all_gather_single(pack.flat, own, sync), sync)
    return pack.unpacked_after(group.all_gather(pack.rows(), own, sync), sync)


def reduce_scatter(
    group: Transport, wholes: Sequence[DividedTensor], op: ReduceOp, sync: bool
) -> tuple[CommTask, Sequence[Tensor]]:
    """Return the task, and this rank's flat piece of each reduction, which the task fills."""
    pack = _Pack(wholes).filled()
    own = pack.flat.new_empty(pack.sizes[group.rank])
    if pack.is_even:
        task = group.reduce_scatter_single(own, pack.flat, op, sync)
    else:
        task = group.reduce_scatter(own, pack.rows(), op, sync)
    return task, own.split_with_sizes(pack.numels[group.rank])


def all_to_all(
    group: Transport, outputs: Sequence[DividedTensor], inputs: Sequence[DividedTensor], sync: bool
) -> CommTask:
    """Piece j of an input on rank i becomes piece i of that output on rank j."""
    received, sent = _Pack(outputs), _Pack(inputs).filled()
    task = group.alltoall_single(received.flat, sent.flat, received.sizes, sent.sizes, sync)
    return received.unpacked_after(task, sync)


class _Pack:
    """A pack is a flat buffer with a row for each rank, which holds its piece of every tensor."""

    def __init__(self, tensors: Sequence[DividedTensor]) -> None:
        self._tensors, first = tensors, tensors[0].whole
        #: These count the elements of each rank's pieces, and of each rank's row.
        self.numels = list(zip(*(each.numels() for each in tensors), strict=True))
        self.sizes = tuple(map(sum, self.numels))
        self.is_even = len(set(self.sizes)) == 1
        self._is_view = len(tensors) == 1 and tensors[0].is_packed()
        self.flat = first.view(-1) if self._is_view else first.new_empty(sum(self.sizes))

    def rows(self) -> Sequence[Tensor]:
        return self.flat.split_with_sizes(self.sizes)

    def row(self, rank: int) -> Tensor:
        return self.flat.narrow(0, sum(self.sizes[:rank]), self.sizes[rank])

    def filled(self) -> "_Pack":
        for packed, pieces in self._counterparts():
            packed.copy_(pieces)
        return self

    def unpacked_after(self, task: CommTask, sync: bool) -> CommTask:
        if sync:
            self._unpack()
            return task
        return ChainedTask(task, self._unpack)

    def _unpack(self) -> None:
        for packed, pieces in self._counterparts():
            pieces.copy_(packed)

    def _counterparts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the same pieces in the buffer and in a tensor, for each run of like ranks."""
        first = start = 0
        for numels, ranks in itertools.groupby(() if self._is_view else self.numels):
            count, size = len(list(ranks)), sum(numels)
            block = self.flat.narrow(0, start, count * size).view(count, size)
            for tensor, packed in zip(
                self._tensors, block.split_with_sizes(numels, 1), strict=True
            ):
                if packed.numel():
                    pieces = tensor.stacked(first, count)
                    yield packed if pieces.dim() == 2 else packed.view(pieces.shape), pieces
            first, start = first + count, start + count * size
