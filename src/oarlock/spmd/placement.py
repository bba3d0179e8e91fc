"""How a value lies along each axis of a mesh. This is geometry: it moves nothing."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from oarlock.graph.program import TensorType
from oarlock.graph.sizes import symbolic


class Unsharded(Enum):
    REPLICATED = "R"
    #: The value is the sum of what the ranks hold.
    PARTIAL = "P"

    def __str__(self) -> str:
        return self.value


REPLICATED, PARTIAL = Unsharded


class GroupedShard(NamedTuple):
    """Seen as `[groups, units, rest]`, a dim has its units shared out among the ranks.

    Plain rows are one group. A fused QKV is three, and heads folded into a batch are as many groups
    as the batch has rows. Where the ranks divide the dim evenly there is one unit for each.
    """

    dim: int
    groups: int
    units: int

    def __str__(self) -> str:
        return f"S{self.dim}/{int(self.groups)}x{int(self.units)}"

    def fits(self, size: int) -> bool:
        return size > 0 and size % (self.groups * self.units) == 0

    def encloses(self, other: "GroupedShard") -> bool:
        """Whether the other cuts only within this one's units."""
        return self.dim == other.dim and other.groups % (self.groups * self.units) == 0


Placement: TypeAlias = Unsharded | GroupedShard
Placements: TypeAlias = tuple[Placement, ...]
"""One for each axis of the mesh."""


def parse_placement(text: str) -> Placement:
    if match := re.fullmatch(r"S(\d+)/([1-9]\d*)x([1-9]\d*)", text):
        return GroupedShard(*map(int, match.groups()))
    return Unsharded(text)


def finest_shard(dim: int, size: int, ranks: int, groups: int = 1) -> GroupedShard | None:
    """The finest cut of that dim within `groups`, if it leaves every rank something."""
    if ranks == 1 or size % groups or size // groups < ranks:
        return None
    return GroupedShard(dim, groups, size // groups if size // groups % ranks else ranks)


def are_compatible(first: Placement, second: Placement) -> bool:
    """Whether two axes can place one value so. Their cuts then commute."""
    if (
        not (isinstance(first, GroupedShard) and isinstance(second, GroupedShard))
        or first.dim != second.dim
    ):
        return True
    return first.encloses(second) or second.encloses(first)


@symbolic
def units_before(units: int, ranks: int, rank: int) -> int:
    """Those of the lower ranks: as DTensor has them, or evenly where that would leave one none."""
    if is_chunked(units, ranks):
        return min(-(-units // ranks) * rank, units)
    return units // ranks * rank + min(rank, units % ranks)


@symbolic
def units_of(units: int, ranks: int, rank: int) -> int:
    return units_before(units, ranks, rank + 1) - units_before(units, ranks, rank)


def unit_counts(units: int, ranks: int) -> list[int]:
    return [units_of(units, ranks, rank) for rank in range(ranks)]


def is_chunked(units: int, ranks: int) -> bool:
    return -(-units // ranks) * (ranks - 1) < units


def largest_fraction(placement: Placement, ranks: int) -> float:
    return (
        -(-placement.units // ranks) / placement.units
        if isinstance(placement, GroupedShard)
        else 1.0
    )


class Split(NamedTuple):
    """A cut, as it applies to a tensor that a rank holds: each peer's length within each group."""

    dim: int
    groups: int
    lengths: tuple[int, ...]

    def pieces(self, whole: Tensor) -> Sequence[Tensor]:
        """Views, in which the groups are a dim of their own."""
        grouped = whole.unflatten(self.dim, (self.groups, sum(self.lengths)))
        return torch.split_with_sizes(grouped, self.lengths, self.dim + 1)

    def shape(self, like: Sequence[int], peer: int | None) -> list[int]:
        """That of a peer's piece; with None, that of the whole."""
        length = sum(self.lengths) if peer is None else self.lengths[peer]
        return [*like[: self.dim], self.groups * length, *like[self.dim + 1 :]]

    def __repr__(self) -> str:
        return f"dim {self.dim} in {self.groups}x{list(self.lengths)}"


@dataclass(frozen=True)
class MeshCoordinate:
    """A rank's place in a mesh. The first seat never holds less than another."""

    mesh: tuple[int, ...]
    indices: tuple[int, ...]

    @staticmethod
    def first(mesh: Sequence[int]) -> "MeshCoordinate":
        return MeshCoordinate(tuple(mesh), (0,) * len(mesh))

    def shape(self, whole: Sequence[int], placements: Placements) -> tuple[int, ...]:
        local = list(whole)
        for shard, own in self._own_units(placements):
            local[shard.dim] = local[shard.dim] // shard.units * own
        return tuple(local)

    def local_type(self, whole: TensorType, placements: Placements) -> TensorType:
        return TensorType(self.shape(whole.shape, placements), whole.dtype)

    def split(
        self, whole: Sequence[int], held: Placements, axis: int, shard: GroupedShard
    ) -> Split:
        """How `shard` over `axis` divides what this rank holds under `held`."""
        groups = shard.groups
        for other, own in self._own_units(held):
            groups = groups // other.units * own if other.encloses(shard) else groups
        unit = self.shape(whole, held)[shard.dim] // (groups * shard.units)
        return Split(
            shard.dim, groups, tuple(unit * n for n in unit_counts(shard.units, self.mesh[axis]))
        )

    def take(self, whole: Tensor, placements: Placements) -> Tensor:
        """This rank's part of a whole tensor: a view, if one is possible."""
        tensor, held = whole, [REPLICATED] * len(placements)
        for axis, each in enumerate(placements):
            if isinstance(each, GroupedShard):
                split = self.split(whole.shape, tuple(held), axis, each)
                tensor = split.pieces(tensor)[self.indices[axis]].flatten(each.dim, each.dim + 1)
                held[axis] = each  # type: ignore[call-overload]
        return tensor

    def start(self, whole: Sequence[int], placements: Placements, dim: int) -> int:
        """Where this rank's part begins, of a dim that is cut once and in one group."""
        for axis, each in enumerate(placements):
            if isinstance(each, GroupedShard) and each.dim == dim:
                return whole[dim] // each.units * self._unit_range(each, axis)[0]
        return 0

    def copies(self, placements: Placements) -> int:
        return math.prod(n for n, x in zip(self.mesh, placements, strict=True) if x is REPLICATED)

    def _own_units(self, placements: Placements) -> Iterator[tuple[GroupedShard, int]]:
        for axis, each in enumerate(placements):
            if isinstance(each, GroupedShard):
                yield each, self._unit_range(each, axis)[1]

    def _unit_range(self, shard: GroupedShard, axis: int) -> tuple[int, int]:
        """This rank's first unit, and how many it has."""
        where = shard.units, self.mesh[axis], self.indices[axis]
        return (
            (where[2], 1) if shard.units == where[1] else (units_before(*where), units_of(*where))
        )


def replaced(placements: Placements, axis: int, placement: Placement) -> Placements:
    return (*placements[:axis], placement, *placements[axis + 1 :])


class Move(NamedTuple):
    """A change along one axis, which takes one collective or none."""

    axis: int
    source: Placement
    target: Placement

    @property
    def collective(self) -> str | None:
        if self.source is REPLICATED:
            return None
        if self.source is PARTIAL:
            return "all_reduce" if self.target is REPLICATED else "reduce_scatter"
        return "all_gather" if self.target is REPLICATED else "all_to_all"


def splits_for(
    move: Move, coordinate: MeshCoordinate, shape: Sequence[int], held: Placements
) -> dict[str, Split]:
    """How a move divides a value of that shape, by the name of its collective's argument."""

    def split(shard: Placement, beside: Placement = REPLICATED) -> Split:
        assert isinstance(shard, GroupedShard)
        return coordinate.split(shape, replaced(held, move.axis, beside), move.axis, shard)

    if move.collective == "all_to_all":
        return {"splits": split(move.target, move.source), "joins": split(move.source, move.target)}
    shards = [each for each in (move.source, move.target) if isinstance(each, GroupedShard)]
    return {"splits": split(shards[0])} if shards else {}


def moves_between(source: Placements, target: Placements) -> list[Move]:
    """The moves between two layouts: first those that leave less to send."""
    moves = []
    while source != target:
        pending = [
            Move(axis, *pair)
            for axis, pair in enumerate(zip(source, target, strict=True))
            if pair[0] != pair[1]
        ]
        direct = [each for each in pending if _is_direct(each, source)]
        if direct:
            move = min(
                direct,
                key=lambda m: (
                    not isinstance(m.target, GroupedShard),
                    isinstance(m.source, GroupedShard),
                ),
            )
        else:
            move = next(m for m in pending if isinstance(m.source, GroupedShard))._replace(
                target=REPLICATED
            )
        moves.append(move)
        source = replaced(source, move.axis, move.target)
    return moves


def _is_direct(move: Move, held: Placements) -> bool:
    if move.target is PARTIAL:
        return move.source is REPLICATED
    return all(are_compatible(move.target, each) for each in held)
