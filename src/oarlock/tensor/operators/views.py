"""`view` on a distributed tensor, which every linear layer does to a batch of sequences.

DTensor refuses, or miscounts, when the pieces of the old shape are not the pieces of the new: seven
sequences over two ranks flattened into tokens, say, or nine heads over two. Here a cut that carries
over is kept, and any other is gathered first, which makes the result a copy as `reshape`'s may be.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from oarlock.comm import world
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.layout import Layout, box_shape, chunk

Shape = tuple[int, ...]


def _view(_operator: Any, args: Sequence[Any], _kwargs: dict[str, Any]) -> DTensor:
    tensor = dtensors.simplified(args[0])
    shape, stride, before, after = _plan(
        tuple(tensor.shape), tensor.stride(), tuple(args[1]), dtensors.layout_of(tensor)
    )
    local = dtensors.piece_of(tensor, before)
    if (box := after.box(shape, world.get_rank())) is not None:
        local = local.reshape(box_shape(box))
    return _torch.assemble(local, tensor.device_mesh, after.placements, shape, stride)


@lru_cache(maxsize=4096)
def _plan(
    old: Shape, stride: Shape, asked: Shape, layout: Layout
) -> tuple[Shape, Shape, Layout, Layout]:
    """The new shape and stride, the layout to view the tensor in, and the layout that results."""
    viewed = torch.empty_strided(old, stride, device="meta").view(asked)
    new, before, after = tuple(viewed.shape), list(layout.placements), list(layout.placements)
    free = list(range(len(new)))
    for dim in sorted({dim for _, dim in layout.cuts}):
        axes = [axis for axis, each in layout.cuts if each == dim]
        # Cuts over later axes lie within those over earlier ones, so they are given up first.
        for kept in range(len(axes), 0, -1):
            ways = [layout.mesh.shape[axis] for axis in axes[:kept]]
            if heirs := [each for each in free if _runs(old, dim, ways) == _runs(new, each, ways)]:
                free.remove(heirs[0])
                for axis in axes[:kept]:
                    after[axis] = Shard(heirs[0])
                break
            before[axes[kept - 1]] = after[axes[kept - 1]] = Replicate()
    return (
        new,
        viewed.stride(),
        Layout(layout.mesh, tuple(before)),
        Layout(layout.mesh, tuple(after)),
    )


def _runs(shape: Shape, dim: int, ways: Sequence[int]) -> tuple[int, list[int]]:
    """Cutting `dim` gives each rank a number of runs of consecutive elements, of these lengths."""
    lengths = []
    for place in itertools.product(*map(range, ways)):
        indices = range(shape[dim])
        for parts, index in zip(ways, place, strict=True):
            indices = chunk(indices, parts, index)
        lengths.append(len(indices) * math.prod(shape[dim + 1 :]))
    return math.prod(shape[:dim]), lengths


HANDLERS = dict.fromkeys((torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default), _view)
