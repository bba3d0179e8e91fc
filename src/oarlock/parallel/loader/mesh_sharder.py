"""This sharder turns a batch into distributed tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from oarlock.base import environment
from oarlock.base.errors import ArgumentError, CollectiveMismatchError
from oarlock.base.places import uploaded
from oarlock.comm import world
from oarlock.parallel.loader import columns
from oarlock.parallel.loader.collation import Collation
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.sharder import GlobalBatch, LoadedBatch, LocalBatch
from oarlock.parallel.trees import leaves, map_leaves, with_children
from oarlock.tensor import dtensors
from oarlock.tensor.layout import Layout, part
from oarlock.tensor.mesh import ProcessMesh, axis_of, checked_mesh
from oarlock.tensor.operators import register_dtensor_rules


class MeshSharder:
    """A mesh sharder puts each item of a batch on its mesh, replicated or sharded along dim 0.

    Args:
        keeps_whole: A batch that every rank has anyway stays in plain tensors.
    """

    def __init__(
        self,
        meshes: Any,
        input_keys: Sequence[Any] | None,
        shard_dims: Any,
        keeps_whole: bool = False,
    ) -> None:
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
        self._keys, self._keeps_whole = input_keys, keeps_whole
        self.takes_local_batches = len(set(self._layouts)) == 1 and input_keys is None
        self._device = environment.ParallelEnv().device
        register_dtensor_rules()

    def positions(self, total: int) -> range:
        box = self._layouts[0].box((total,), world.get_rank())
        return box[0] if box else range(0)

    def holders(self, digests: Sequence[Any] | None = None) -> list[int]:
        """Return the ranks whose samples make up the batch. Given digests, compare the replicas."""
        if len(set(self._layouts)) > 1:
            raise ArgumentError(
                "is_dataset_splitted needs one mesh and one shard_dims for all items."
            )
        layout = self._layouts[0]
        if digests is not None and (pair := self._replicas_that_differ(digests)):
            raise CollectiveMismatchError(
                f"Ranks {pair[0]} and {pair[1]} hold the same shard, but their loaders "
                "yield different samples. Split the dataset, and seed the ranks, by their position "
                "along shard_dims alone."
            )
        return [rank for rank in layout.mesh.process_ids if layout.is_first_copy(rank)]

    def from_global(
        self, whole: GlobalBatch, collation: Collation, comm: Communicator
    ) -> LoadedBatch:
        batch = collation.finished(whole.batch)
        if self._keeps_whole and not collation.is_default:
            return LoadedBatch(map_leaves(self._on_device, batch))
        return LoadedBatch(self._by_item(batch, self._sharded))

    def from_local(
        self,
        read: Callable[[], LocalBatch | None],
        collation: Collation,
        comm: Communicator,
        is_split: bool,
    ) -> LoadedBatch | None:
        parts: list[LocalBatch | None] = []
        holders, layout = self.holders(), self._layouts[0]
        has_replicas = len(holders) < len(layout.mesh.process_ids)

        def report() -> _Outline | None:
            parts.append(part := read())
            if part is None:
                return None
            rest = map_leaves(_without_samples, part.batch) if collation.is_default else None
            return _Outline(part.size, rest, digest(part.batch) if has_replicas else "")

        outlines = comm.each(report)
        digests = [each and each.digest for each in outlines] if has_replicas else None
        self.holders(digests if is_split else None)
        if not (held := [x for x in (outlines[rank] for rank in holders) if x is not None]):
            return None
        own, total = parts[0], sum(each.size or 0 for each in held)
        boxes = ((outlines[r], layout.box((total,), r)) for r in layout.mesh.process_ids)
        if (
            self.takes_local_batches
            and collation.is_default
            and all(box and len(box[0]) == (each.size if each else 0) for each, box in boxes)
            and len({_forms(each.rest) for each in held}) == 1
            and not (digests and self._replicas_that_differ(digests))
        ):
            rests = [each.rest for each in held]
            rest = columns.joined(columns.default_schema(rests[0]), rests)
            return LoadedBatch(self._assembled(rest, own, total))
        # The ranks' samples are not divided as a distributed tensor's are. That usually happens in
        # the last batch of a split dataset.
        gathered = comm.gathered(own if comm.rank in holders else None)
        given = [x for x in (gathered[rank] for rank in holders) if x is not None]
        schema = given[0].schema or columns.ready_made_schema(given[0].batch)
        batch = columns.joined(schema, [each.batch for each in given])
        return self.from_global(GlobalBatch(batch, None, 0), collation, comm)

    def _replicas_that_differ(self, digests: Sequence[Any]) -> tuple[int, int] | None:
        layout, firsts = self._layouts[0], dict[Any, int]()
        ranks = layout.mesh.process_ids
        for rank in ranks:
            first = firsts.setdefault(layout.box((len(ranks) ** 2,), rank), rank)
            if digests[rank] != digests[first]:
                return first, rank
        return None

    def _assembled(self, rest: Any, own: LocalBatch | None, total: int) -> Any:
        """Build the distributed batch. `rest` is the global batch without its tensors' samples."""
        pieces = (x for x in leaves(own.batch if own else rest) if isinstance(x, Tensor))
        is_outside = world.get_rank() not in self._layouts[0].mesh

        def assemble(leaf: Any, layout: Layout) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            piece = leaf.new_empty(0) if is_outside else next(pieces)
            return dtensors.wrap(uploaded(piece, self._device), layout, (total, *leaf.shape[1:]))

        return self._by_item(rest, assemble)

    def _sharded(self, leaf: Any, layout: Layout) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype.kind in "biufc":
            leaf = torch.as_tensor(leaf)
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            return self._on_device(leaf)
        box = layout.box(leaf.shape, world.get_rank())
        piece = leaf.new_empty(0) if box is None else part(leaf, box)
        return dtensors.wrap(uploaded(piece, self._device).contiguous(), layout, leaf.shape)

    def _on_device(self, leaf: Any) -> Any:
        return uploaded(leaf, self._device) if isinstance(leaf, Tensor) else leaf

    def _by_item(self, batch: Any, function: Callable[[Any, Layout], Any]) -> Any:
        def distribute(item: Any, layout: Layout) -> Any:
            return map_leaves(lambda leaf: function(leaf, layout), item)

        if batch is None or (len(self._layouts) == 1 and self._keys is None):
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
        return with_children(batch, {key: distribute(batch[key], layout) for key, layout in pairs})


class _Outline(NamedTuple):
    """An outline is what the other ranks must know about a local batch."""

    size: int | None
    #: This is the batch without its tensors' samples.
    rest: Any
    digest: str


def _without_samples(leaf: Any) -> Any:
    return leaf[:0] if isinstance(leaf, Tensor) else leaf


def _forms(rest: Any) -> str:
    return digest(map_leaves(lambda leaf: leaf if isinstance(leaf, Tensor) else None, rest))


def _layout(mesh: ProcessMesh, axis: int | str | None) -> Layout:
    dtensors.check_in_job(mesh, "the batches")
    sharded = None if axis is None else axis_of(mesh, axis)
    return Layout(
        mesh, tuple(Shard(0) if each == sharded else Replicate() for each in range(mesh.ndim))
    )
