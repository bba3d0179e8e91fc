"""Which rows of a global batch a rank needs, and what it makes of them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from oarlock.base import environment
from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.comm.pickles import everyones
from oarlock.parallel.loader.batches import columns, count_rows, map_columns, take_rows, with_items
from oarlock.parallel.uneven import SHARES
from oarlock.tensor import dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh, axis_of, checked_mesh
from oarlock.tensor.operators import teach_dtensor


class Share(Protocol):
    def rows(self, total: int) -> range:
        """The rows that this rank must read, of a batch of `total`."""

    def deliver(self, batch: Any, rows: range, total: int) -> Any:
        """What the loader yields, given a batch that holds those rows."""

    def deliver_own(self, batch: Any) -> Any:
        """What it yields, given this rank's batch from a dataset that was split beforehand."""


class PlainShare:
    """Consecutive rows, as evenly as they divide."""

    def rows(self, total: int) -> range:
        rank, (each, extra) = world.get_rank(), divmod(total, world.get_world_size())
        start = rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def deliver(self, batch: Any, rows: range, total: int) -> Any:
        SHARES.are_uneven = bool(total % world.get_world_size())
        return batch

    def deliver_own(self, batch: Any) -> Any:
        return batch


class MeshShare:
    """Distributed tensors: each item of a batch on its mesh, whole or cut by rows."""

    def __init__(self, meshes: Any, input_keys: Sequence[Any] | None, shard_dims: Any) -> None:
        meshes = list(meshes) if isinstance(meshes, list | tuple) else [meshes]
        axes = (
            list(shard_dims) if isinstance(shard_dims, list | tuple) else [shard_dims] * len(meshes)
        )
        meshes = meshes * len(axes) if len(meshes) == 1 else meshes
        if not meshes or len(axes) != len(meshes):
            raise ArgumentError(f"shard_dims has {len(axes)} entries for {len(meshes)} meshes.")
        self._layouts = [
            _layout(checked_mesh(m), axis) for m, axis in zip(meshes, axes, strict=True)
        ]
        self._keys = input_keys
        self._device = environment.ParallelEnv().device
        teach_dtensor(self._device)

    def rows(self, total: int) -> range:
        boxes = (layout.box((total,), world.get_rank()) for layout in self._layouts)
        needed = [box[0] for box in boxes if box and box[0]]
        starts, stops = [each.start for each in needed], [each.stop for each in needed]
        return range(min(starts, default=0), max(stops, default=0))

    def deliver(self, batch: Any, rows: range, total: int) -> Any:
        shapes = _agreed_shapes(batch, len(rows))

        def distribute(item: Any, layout: Layout) -> Any:
            box = layout.box((total,), world.get_rank())
            own = (
                range(box[0].start - rows.start, box[0].stop - rows.start)
                if box and box[0]
                else range(0)
            )

            def one(column: Any) -> Any:
                piece, trailing = column[own.start : own.stop], shapes[id(column)]
                if not isinstance(piece, Tensor | np.ndarray):
                    return piece
                local = torch.as_tensor(piece, device=self._device).contiguous()
                local = local.reshape((len(own), *trailing) if box else (0,))
                return dtensors.wrap(local, layout, (total, *trailing))

            return map_columns(one, item)

        return self._by_item(batch, distribute)

    def deliver_own(self, batch: Any) -> Any:
        transport = world.member_transport(None)
        counts = everyones(transport, count_rows(batch))
        layout = self._layouts[0]
        if len(set(self._layouts)) > 1:
            raise ArgumentError(
                "is_dataset_splitted needs one mesh and one shard_dims for all items."
            )
        holders = [r for r in layout.mesh.process_ids if layout.is_first_copy(r)]
        total = sum(counts[rank] for rank in holders)
        boxes = {rank: layout.box((total,), rank) for rank in layout.mesh.process_ids}
        if any(box and len(box[0]) != counts[rank] for rank, box in boxes.items()):
            # The ranks' rows do not lie as a distributed tensor's do; a last batch, usually.
            everything = [columns(each) for each in everyones(transport, batch)]
            parts = zip(*(everything[rank] for rank in holders), strict=True)
            batch = map_columns(lambda _: _joined(next(parts)), batch)
            batch = take_rows(batch, self.rows(total))
        return self.deliver(batch, self.rows(total), total)

    def _by_item(self, batch: Any, distribute: Any) -> Any:
        if len(self._layouts) == 1 and self._keys is None:
            return distribute(batch, self._layouts[0])
        keys = self._keys
        if keys is None:
            keys = list(batch) if isinstance(batch, Mapping) else range(len(batch))
        layouts = self._layouts * len(keys) if len(self._layouts) == 1 else self._layouts
        fits = isinstance(batch, list | tuple) if self._keys is None else False
        if isinstance(batch, Mapping):
            fits = all(key in batch for key in keys)
        if not fits or len(keys) != len(layouts):
            found = (
                list(batch)
                if isinstance(batch, Mapping)
                else f"a {type(batch).__name__} of {len(batch)}"
            )
            raise ArgumentError(
                f"There are {len(self._layouts)} meshes, and input_keys is {self._keys}, which "
                f"does not fit a batch of {found}."
            )
        pairs = zip(keys, layouts, strict=True)
        return with_items(batch, {key: distribute(batch[key], layout) for key, layout in pairs})


def _layout(mesh: ProcessMesh, axis: int | str | None) -> Layout:
    dtensors.check_in_job(mesh, "the batches")
    cut = None if axis is None else axis_of(mesh, axis)
    return Layout(
        mesh, tuple(Shard(0) if each == cut else Replicate() for each in range(mesh.ndim))
    )


def _agreed_shapes(batch: Any, rows: int) -> dict[int, tuple[int, ...]]:
    """The shape of a row of each column, by the column's id. A rank without rows cannot know it."""
    own = columns(batch)
    if rows and (odd := {len(column) for column in own} - {rows, 0}):
        raise ArgumentError(f"A batch of {rows} samples has a tensor with {odd.pop()} in dim 0.")
    shapes = [tuple(getattr(column, "shape", ()))[1:] for column in own]
    told = [
        each
        for each in everyones(world.member_transport(None), shapes if rows else None)
        if each is not None
    ]
    if other := next((each for each in told if each != told[0]), None):
        raise ArgumentError(
            f"The ranks' shares of a batch have rows of different shapes, {told[0]} and {other}, "
            "so they do not make one tensor. Have collate_fn pad to a fixed length."
        )
    return dict(zip(map(id, own), told[0] if told else shapes, strict=False))


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Tensor | np.ndarray):
        return torch.cat([torch.as_tensor(each) for each in parts if len(each)])
    return [each for part in parts for each in part]
