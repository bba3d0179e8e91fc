"""This module works out which shards survive a `view`, such as every linear layer takes.

DTensor refuses, or miscounts, when the shards of the old shape are not the shards of the new: seven
sequences over two ranks flattened into tokens, say, or nine heads over two.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch.distributed.tensor import Replicate, Shard

from oarlock.tensor.layout import Layout, chunk

Shape = tuple[int, ...]


@lru_cache(maxsize=4096)
def plan_view(
    old: Shape, stride: Shape, asked: Shape, layout: Layout
) -> tuple[Shape, Shape, Layout, Layout]:
    """Return the new shape and stride, the layout to take the view in, and the view's layout."""
    viewed = torch.empty_strided(old, stride, device="meta").view(asked)
    new, before, after = tuple(viewed.shape), list(layout.placements), list(layout.placements)
    free = list(range(len(new)))
    for dim in sorted({dim for _, dim in layout.sharded_axes}):
        axes = [axis for axis, each in layout.sharded_axes if each == dim]
        # Shards over later axes lie within those over earlier ones, so they are given up first.
        for kept in range(len(axes), 0, -1):
            ways = [layout.mesh.shape[axis] for axis in axes[:kept]]
            if matches := [
                each for each in free if _runs(old, dim, ways) == _runs(new, each, ways)
            ]:
                free.remove(matches[0])
                for axis in axes[:kept]:
                    after[axis] = Shard(matches[0])
                break
            before[axes[kept - 1]] = after[axes[kept - 1]] = Replicate()
    return (
        new,
        viewed.stride(),
        Layout(layout.mesh, tuple(before)),
        Layout(layout.mesh, tuple(after)),
    )


def _runs(shape: Shape, dim: int, ways: Sequence[int]) -> tuple[int, list[int]]:
    """Sharding `dim` gives each rank runs of consecutive elements.

    Return their count and lengths.
    """
    lengths = []
    for coordinates in itertools.product(*map(range, ways)):
        indices = range(shape[dim])
        for parts, index in zip(ways, coordinates, strict=True):
            indices = chunk(indices, parts, index)
        lengths.append(len(indices) * math.prod(shape[dim + 1 :]))
    return math.prod(shape[:dim]), lengths
