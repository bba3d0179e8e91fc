"""This module describes a rank's memory of any tensor as boxes of the whole tensor.

It works for DTensors that other libraries have laid out too.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.tensor._torch import groups_of, local_of
from oarlock.tensor.dtensors import layout_of
from oarlock.tensor.layout import Box, chunk, part
from oarlock.tensor.mesh import coordinates_of


class Patch(NamedTuple):
    """A patch is a box of the whole tensor, with the view of local memory that holds it."""

    box: Box
    view: Tensor


def patches_of(tensor: Tensor, name: str) -> list[Patch]:
    """Return this rank's patches, none of them empty. A dim sharded in groups gives several."""
    local, runs = local_of(tensor), [[range(size)] for size in tensor.shape]
    if isinstance(tensor, DTensor):
        layout = layout_of(tensor)
        if (coordinates := coordinates_of(layout.mesh, world.get_rank())) is None:
            return []
        for placement, parts, index in zip(
            layout.placements, layout.mesh.shape, coordinates, strict=True
        ):
            if groups := groups_of(placement):
                dim = placement.dim  # type: ignore[attr-defined]
                runs[dim] = list(_shard_of_runs(runs[dim], groups, parts, index))
    shape = [sum(map(len, each)) for each in runs]
    if 0 in shape and not local.numel():
        return []
    if shape != list(local.shape):
        raise ArgumentError(
            f"The placements of {name} give this rank a piece of shape {shape}, but it holds "
            f"{list(local.shape)}."
        )
    return [
        Patch(box, part(local, within))
        for box, within in zip(
            itertools.product(*runs), itertools.product(*map(_end_to_end, runs)), strict=True
        )
    ]


def fill_from(tensor: Tensor, whole: Tensor, name: str) -> None:
    """Overwrite what this rank holds of the tensor with its part of `whole`."""
    for box, view in patches_of(tensor, name):
        view.copy_(part(whole, box))


def _shard_of_runs(runs: list[range], groups: int, parts: int, index: int) -> Iterator[range]:
    """Yield those of the indices in `runs` that one of `parts` ranks keeps."""
    everything = range(sum(map(len, runs)))
    for group in range(groups):
        kept = chunk(chunk(everything, groups, group), parts, index)
        for run, at in zip(runs, _end_to_end(runs), strict=True):
            if share := run[max(kept.start - at.start, 0) : max(kept.stop - at.start, 0)]:
                yield share


def _end_to_end(runs: list[range]) -> list[range]:
    ends = itertools.accumulate(map(len, runs), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))
