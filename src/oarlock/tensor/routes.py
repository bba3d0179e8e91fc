"""This module works out who sends what to whom when a tensor is resharded. It moves no data.

Each rank gets exactly the elements that it needs and lacks. Where partial values must be reduced
for several replicas, the replicas first reduce a share each and then trade their results, as an
all-reduce does.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from oarlock.tensor.layout import Box, Layout, ShardedAxis, overlap, shard_box
from oarlock.tensor.mesh import ProcessMesh, coordinates_of, rank_at

#: Under these reductions one rank can hold the value alone, and the others hold this number.
NEUTRAL = {"sum": 0, "product": 1}


class IncomingBox(NamedTuple):
    sender: int
    box: Box


@dataclass(frozen=True)
class AllToAllStep:
    """A step is one all-to-all, as one rank sees it."""

    held: Box | None
    wanted: Box | None
    sends: dict[int, Box]
    #: Entries with the same box are terms of one reduction, in the order of the mesh.
    receives: list[IncomingBox]
    reduce_op: str | None
    #: It is true if any rank sends to another. If none does, there is no collective.
    communicates: bool


@dataclass(frozen=True)
class _Holding:
    """A holding is a layout in more detail. An axis that is in none of its lists holds replicas."""

    mesh: ProcessMesh
    sharded_axes: Sequence[ShardedAxis]
    #: Along these axes the ranks hold terms that are to be reduced now.
    terms: Sequence[int] = ()
    #: These axes stay partial, so data never crosses them.
    lanes: Sequence[int] = ()
    #: Along these axes only the first rank holds anything.
    firsts: Sequence[int] = ()

    @property
    def replica_axes(self) -> list[int]:
        taken = {*(axis for axis, _ in self.sharded_axes), *self.terms, *self.lanes, *self.firsts}
        return [axis for axis, n in enumerate(self.mesh.shape) if axis not in taken and n > 1]

    def box(self, shape: Sequence[int], rank: int) -> Box | None:
        coordinates = coordinates_of(self.mesh, rank)
        if coordinates is None or any(coordinates[axis] for axis in self.firsts):
            return None
        return shard_box(shape, self.sharded_axes, self.mesh, coordinates)

    def nearest(self, receiver: int, index: int) -> list[int]:
        """Return the coordinates of the replica that serves `receiver`: its own, or round-robin."""
        if (coordinates := coordinates_of(self.mesh, receiver)) is not None:
            return list(coordinates)
        return [index % length for length in self.mesh.shape]

    def senders(self, near: list[int]) -> Iterator[int]:
        """Yield one holder of every distinct shard and term."""
        free = {*(axis for axis, _ in self.sharded_axes), *self.terms}
        choices = [
            range(length) if axis in free else [0 if axis in self.firsts else near[axis]]
            for axis, length in enumerate(self.mesh.shape)
        ]
        return (rank_at(self.mesh, coordinates) for coordinates in itertools.product(*choices))

    def serves(self, sender: int, near: list[int]) -> bool:
        coordinates = coordinates_of(self.mesh, sender)
        fixed = (*self.replica_axes, *self.lanes)
        return coordinates is not None and all(coordinates[axis] == near[axis] for axis in fixed)


@lru_cache(maxsize=4096)
def route(shape: tuple[int, ...], source: Layout, target: Layout, rank: int) -> list[AllToAllStep]:
    """Return the steps that take a tensor of at least one dim from `source` to `target`."""
    same_reduction = source.mesh == target.mesh and source.reduce_op == target.reduce_op
    lanes = [axis for axis in source.partial_axes if same_reduction and axis in target.partial_axes]
    terms = [a for a in source.partial_axes if a not in lanes and source.mesh.shape[a] > 1]
    firsts = [a for a in target.partial_axes if a not in lanes and target.reduce_op in NEUTRAL]
    start = _Holding(source.mesh, source.sharded_axes, terms, lanes)
    end = _Holding(target.mesh, target.sharded_axes, (), lanes, firsts)
    if not (terms and end.replica_axes):
        return [_step(shape, start, end, source.reduce_op if terms else None, rank)]
    largest = shard_box(shape, end.sharded_axes, end.mesh, [0] * end.mesh.ndim)
    longest = max(range(len(shape)), key=lambda dim: len(largest[dim]))
    shares = [*end.sharded_axes, *((axis, longest) for axis in end.replica_axes)]
    between = _Holding(end.mesh, shares, (), lanes, firsts)
    return [
        _step(shape, start, between, source.reduce_op, rank),
        _step(shape, between, end, None, rank),
    ]


def _step(
    shape: Sequence[int], start: _Holding, end: _Holding, op: str | None, rank: int
) -> AllToAllStep:
    held, wanted = start.box(shape, rank), end.box(shape, rank)
    sends, receives, communicates = {}, [], bool(op)
    for index, receiver in enumerate(end.mesh.process_ids):
        if (needed := end.box(shape, receiver)) is None or not all(needed):
            continue
        near, own = start.nearest(receiver, index), start.box(shape, receiver)
        communicates |= own is None or overlap(own, needed) != needed
        if held is not None and start.serves(rank, near) and (box := overlap(held, needed)):
            sends[receiver] = box
        if receiver == rank:
            for sender in start.senders(near):
                if box := overlap(start.box(shape, sender) or (), needed):
                    receives.append(IncomingBox(sender, box))
    return AllToAllStep(held, wanted, sends, receives, op, communicates)
