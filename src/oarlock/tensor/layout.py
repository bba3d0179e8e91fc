"""A layout says which elements of a tensor each rank holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from oarlock.tensor._torch import groups_of
from oarlock.tensor.mesh import ProcessMesh, coordinates_of

Box: TypeAlias = tuple[range, ...]
"""A box is a block of a tensor: a range of indices in each dim."""

ShardedAxis: TypeAlias = tuple[int, int]
"""This pairs a mesh axis with the tensor dim that is sharded over it."""


@dataclass(frozen=True)
class Layout:
    """A layout is a mesh, with one placement for each of its axes."""

    mesh: ProcessMesh
    placements: tuple[Placement, ...]

    @staticmethod
    def replicated(mesh: ProcessMesh) -> "Layout":
        return Layout(mesh, (Replicate(),) * mesh.ndim)

    @cached_property
    def sharded_axes(self) -> list[ShardedAxis]:
        return [(axis, p.dim) for axis, p in enumerate(self.placements) if isinstance(p, Shard)]

    @cached_property
    def is_grouped(self) -> bool:
        """It is true if a dim is sharded in groups, as the planner shards a fused QKV."""
        return any(groups_of(each) > 1 for each in self.placements)

    @cached_property
    def partial_axes(self) -> list[int]:
        return [axis for axis, each in enumerate(self.placements) if each.is_partial()]

    @property
    def reduce_op(self) -> str | None:
        return next((p.reduce_op for p in self.placements if isinstance(p, Partial)), None)

    def reduced(self) -> "Layout":
        """Return this layout with every reduction done, which is the layout of a gradient."""
        kept = (Replicate() if each.is_partial() else each for each in self.placements)
        return Layout(self.mesh, tuple(kept))

    def box(self, shape: Iterable[int], rank: int) -> Box | None:
        """Return the elements that `rank` holds, or None if it is outside the mesh."""
        coordinates = coordinates_of(self.mesh, rank)
        return (
            None
            if coordinates is None
            else shard_box(shape, self.sharded_axes, self.mesh, coordinates)
        )

    def is_first_copy(self, rank: int) -> bool:
        """Return whether `rank` is the first among the replicas of its shard."""
        coordinates = coordinates_of(self.mesh, rank)
        if coordinates is None:
            return False
        return not any(
            i and p.is_replicate() for i, p in zip(coordinates, self.placements, strict=True)
        )

    def replicas_of(self, rank: int) -> tuple[int, ...]:
        """Return all ranks that hold the same shard as `rank`, or none if it is outside."""
        if (coordinates := coordinates_of(self.mesh, rank)) is None:
            return ()
        pairs = zip(coordinates, self.placements, strict=True)
        index = tuple(slice(None) if each.is_replicate() else i for i, each in pairs)
        return tuple(sorted(self.mesh.mesh[index].ravel().tolist()))


def chunk(whole: range, parts: int, index: int) -> range:
    """Return one of `parts` chunks. Their size is rounded up, as in DTensor and Paddle 3."""
    size = -(-len(whole) // parts)
    return whole[index * size : (index + 1) * size]


def shard_box(
    shape: Iterable[int], sharded_axes: Iterable[ShardedAxis], mesh: ProcessMesh, coordinates: Any
) -> Box:
    box, lengths = [range(size) for size in shape], mesh.shape
    for axis, dim in sharded_axes:
        box[dim] = chunk(box[dim], lengths[axis], coordinates[axis])
    return tuple(box)


def overlap(first: Box, second: Box) -> Box | None:
    """Return the elements that are in both boxes, or None if there are none."""
    both = tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return both if all(both) else None


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def part(tensor: Tensor, box: Box, within: Box | None = None) -> Tensor:
    """Return the view of `box` in a tensor that holds the box `within`, by default the whole."""
    for dim, indices in enumerate(box):
        if len(indices) != tensor.shape[dim]:
            tensor = tensor.narrow(
                dim, indices.start - (within[dim].start if within else 0), len(indices)
            )
    return tensor
