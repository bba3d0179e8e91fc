"""`shard_dataloader`."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from oarlock.base.errors import ArgumentError, ArgumentTypeError, CollectiveMismatchError
from oarlock.comm import world
from oarlock.comm.objects import broadcast_object_list
from oarlock.comm.pickles import everyones
from oarlock.parallel.loader.batches import checked_rows, take_rows
from oarlock.parallel.loader.order import Randomness
from oarlock.parallel.loader.shares import MeshShare, PlainShare, Share
from oarlock.tensor.mesh import ProcessMesh

STATE_VERSION = 1
# Swapping random states costs as much as drawing many batches of indices.
_INDEX_BATCHES_AT_A_TIME = 256
_END = object()


class ShardedLoader:
    """What `shard_dataloader` returns. Iterate over it once for each epoch."""

    def __init__(self, loader: DataLoader[Any], share: Share, is_split: bool) -> None:
        self._loader = loader
        self._share = share
        self._is_split = is_split
        self._is_indexed = (
            not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None
        )
        self._lengths = everyones(world.member_transport(None), _length(loader))
        if not is_split and len(set(self._lengths)) > 1:
            raise CollectiveMismatchError(
                f"The ranks' loaders have {self._lengths} batches. Give all the same dataset and "
                "batch size, or pass is_dataset_splitted=True."
            )
        self._randomness = Randomness(loader)
        self._indices = _Indices()
        self._reader = _reader(loader, self._indices) if self._is_indexed and not is_split else None
        #: The epoch under way or, between epochs, the next; counted from 0.
        self.epoch = 0
        self._start = self._agreed(self._randomness.state)
        self._position = 0
        self._resuming = self._has_run = self._start_is_promised = False

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("The dataset has no length.")
        return int(max(self._lengths))

    def __iter__(self) -> Iterator[Any]:
        if not (self._has_run or self._resuming):
            # A plain loader reads the generators only now, perhaps after the model was made.
            fresh = self._start if self._start_is_promised else Randomness(self._loader).state
            self._start = self._agreed(fresh)
            torch.rand((), device="cpu")  # or the next loader would repeat this one's order
        self._has_run = True
        if self._position and not self._resuming:  # the last epoch was broken off
            self._end_epoch()
        self._resuming, self._randomness.state = False, self._start
        for sampler in (self._loader.sampler, self._loader.batch_sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)  # type: ignore[union-attr]
        if self._reader is not None:
            batches = self._read_own_rows(self._reader)
        else:
            batches = self._read_own_dataset() if self._is_split else self._read_everything()
        for batch in batches:
            self._position += 1
            yield batch
        self._end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands. It is the same on every rank, unless the dataset is split."""
        self._start_is_promised = True
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "position": self._position,
            "randomness": self._start,
            **self._circumstances(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next iteration yields the rest of that epoch, which may be nothing, on any ranks."""
        if state_dict.get("version") != STATE_VERSION:
            raise ArgumentError(
                f"This is not a loader's state of version {STATE_VERSION}, the newest known here."
            )
        for name, value in self._circumstances().items():
            if state_dict[name] != value:
                raise ArgumentError(
                    f"The loader was saved with {name} = {state_dict[name]}, and now has {value}, "
                    "so the position would mean other samples."
                )
        self.epoch, self._position = state_dict["epoch"], state_dict["position"]
        self._start, self._resuming = state_dict["randomness"], True

    def _distribute_over(self, mesh: ProcessMesh) -> None:
        """Plain shares become distributed tensors, which cannot be taken for the whole batch."""
        if isinstance(self._share, PlainShare):
            self._share = MeshShare(mesh, None, 0)

    def __getattr__(self, name: str) -> Any:
        """The loader's own attributes, such as `dataset` and `batch_size`, show through."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _agreed(self, state: dict[str, Any]) -> dict[str, Any]:
        states = [state]
        if not self._is_split:
            broadcast_object_list(states, src=0)
        return states[0]

    def _circumstances(self) -> dict[str, Any]:
        part = [world.get_rank(), world.get_world_size()] if self._is_split else None
        return {
            "batch_size": self._loader.batch_size,
            "batches": _length(self._loader),
            "part_of_split_dataset": part,
        }

    def _end_epoch(self) -> None:
        self.epoch, self._position, self._start = self.epoch + 1, 0, self._randomness.state

    def _read_own_rows(self, reader: DataLoader[Any]) -> Iterator[Any]:
        loader = self._loader
        with self._randomness.in_force():
            # A plain loader draws this for its workers, before it shuffles.
            seed = int(
                torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
            )
        assert reader.generator is not None
        # Random augmentation must agree on ranks that read the same rows, and differ on others.
        seed = hash((seed, self._share.rows(2**30).start, self._position)) % 2**63
        reader.generator.manual_seed(seed)
        augmentation = Randomness(loader)
        augmentation.seed(seed)
        order = self._randomness.draw(lambda: loader.batch_sampler or (), _INDEX_BATCHES_AT_A_TIME)
        ahead, behind = itertools.tee(map(list, itertools.islice(order, self._position, None)))

        def own_indices() -> Iterator[list[Any]]:
            for step, indices in enumerate(ahead):
                rows = self._share.rows(len(indices))
                # An empty share still needs a batch's structure. Later ones copy an earlier batch.
                if rows or step == 0:
                    yield indices[rows.start : rows.stop] or indices[:1]

        self._indices.batches = own_indices()
        read, batch, count = iter(reader), None, 0
        for step, indices in enumerate(behind):
            rows = self._share.rows(len(indices))
            if rows or step == 0:
                with augmentation.in_force():
                    batch, count = next(read), len(rows) or 1
            if not rows:
                checked_rows(batch, count, count)
            yield self._share.deliver(
                batch if rows else take_rows(batch, range(0)), rows, len(indices)
            )

    def _remaining_batches(self) -> Iterator[Any]:
        return itertools.islice(
            self._randomness.draw(lambda: self._loader, 1), self._position, None
        )

    def _read_everything(self) -> Iterator[Any]:
        for batch in self._remaining_batches():
            rows = self._share.rows(
                total := checked_rows(batch, 1, self._loader.batch_size or math.inf)
            )
            yield self._share.deliver(take_rows(batch, rows), rows, total)

    def _read_own_dataset(self) -> Iterator[Any]:
        transport, batches, empty = world.member_transport(None), self._remaining_batches(), None
        while True:
            batch = next(batches, _END)
            if batch is not _END:
                empty = take_rows(batch, range(0))
            reports = everyones(transport, (batch is not _END, empty is None))
            if not any(has_batch for has_batch, _ in reports):
                return
            if any(needs_structure for _, needs_structure in reports):
                offered = everyones(transport, empty)
                empty = next(each for each in offered if each is not None)
            yield self._share.deliver_own(empty if batch is _END else batch)


class _Indices:
    """A batch sampler whose batches are set anew for each epoch, so that workers can persist."""

    batches: Iterable[list[Any]] = ()

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.batches)


def _reader(loader: DataLoader[Any], indices: _Indices) -> DataLoader[Any]:
    kept = (
        *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
        *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
    )
    settings = {name: getattr(loader, name) for name in kept}
    return DataLoader(
        loader.dataset, batch_sampler=indices, generator=torch.Generator(), **settings
    )


def _length(loader: DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def first_batch(loader: Iterable[Any]) -> Any:
    """None if it has none to spare. The loader and the generators are left as they were."""
    if not isinstance(loader, DataLoader | ShardedLoader | Sequence):  # it may not start again
        return None
    if isinstance(loader, ShardedLoader):
        twin = copy.copy(loader)
        twin._randomness, twin._position = copy.copy(loader._randomness), 0
        loader, inner = twin, loader._loader
    else:
        inner = loader  # type: ignore[assignment]
    if isinstance(getattr(inner, "dataset", None), IterableDataset):
        return None
    with Randomness(
        inner if isinstance(inner, DataLoader) else DataLoader(cast(Any, []))
    ).in_force():
        return next(iter(loader), None)


def shard_dataloader(
    dataloader: DataLoader[Any],
    meshes: ProcessMesh | Sequence[ProcessMesh] | None = None,
    input_keys: Sequence[Any] | None = None,
    shard_dims: str | int | Sequence[str | int | None] | None = None,
    is_dataset_splitted: bool = False,
) -> ShardedLoader:
    """Shares out each batch of an ordinary loader. Every rank of the job calls it, and iterates.

    The loader's batch is the global one, in the order that the first rank would draw. Each rank
    reads only its rows. All take the same number of steps, and a share may be empty: nothing is
    repeated as padding.

    Args:
        meshes: Without, it yields this rank's plain rows, for `DataParallel` and ZeRO. With, it
            yields distributed tensors: all on one mesh, or each item of a batch on its own.
        input_keys: For batches that are dicts, the keys that `meshes` refer to.
        shard_dims: The mesh axis that rows are cut over, or one for each item. None replicates.
        is_dataset_splitted: The loader yields this rank's share already.
    """
    if not isinstance(dataloader, DataLoader):
        raise ArgumentTypeError(f"Expected a torch DataLoader, not a {type(dataloader).__name__}.")
    if isinstance(dataloader.sampler, DistributedSampler) and not is_dataset_splitted:
        raise ArgumentError(
            "The loader has a DistributedSampler, so its batches would be shared out twice. "
            "Remove the sampler, or pass is_dataset_splitted=True."
        )
    if meshes is None and (input_keys is not None or shard_dims is not None):
        raise ArgumentError("input_keys and shard_dims need meshes.")
    world.init_parallel_env()
    share = PlainShare() if meshes is None else MeshShare(meshes, input_keys, shard_dims)
    return ShardedLoader(dataloader, share, is_dataset_splitted)
