"""These classes give the trainer the global batches, in the order that one process would."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.state import GradientState
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

import oarlock.distributed as dist
from oarlock.base.errors import ArgumentError
from oarlock.parallel.loader.agreement import samplers_of

#: A loader's other options say how it makes batches, and are set anew.
_KEPT_OPTIONS = (
    "collate_fn",
    "generator",
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


def ranks_per_batch(config: DataLoaderConfiguration) -> int:
    """Return how many times the global batch is larger than the batch size of the arguments."""
    return 1 if config.split_batches else dist.get_world_size()


class GlobalLoader:
    """This loader yields the global batches of a loader whose batch size is that of one device."""

    def __init__(self, loader: DataLoader[Any], config: DataLoaderConfiguration) -> None:
        self._plain = _with_global_batches(loader, config)
        self._sharded = dist.prepare(self._plain)
        self._next_epoch = self._skipped = 0
        self._is_restored = False

    def __len__(self) -> int:
        return len(self._sharded)

    def __iter__(self) -> Iterator[Any]:
        for each in (*samplers_of(self._plain), self._plain.dataset):
            if hasattr(each, "set_epoch"):
                each.set_epoch(self._next_epoch)
        self._next_epoch += 1
        skipped, self._skipped = self._skipped, 0
        return itertools.islice(self._sharded, skipped, None)

    def __getattr__(self, name: str) -> Any:
        """The plain loader's attributes, such as `dataset` and `batch_size`, are forwarded."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._plain, name)

    def set_epoch(self, epoch: int) -> None:
        """Set the next epoch, but never back: a trainer that resumes a stream counts from 0."""
        self._next_epoch = max(self._next_epoch, epoch)

    def skip_unless_restored(self, batches: int) -> None:
        """Leave out the first batches of the next epoch, unless `seek` has done so."""
        self._skipped = 0 if self._is_restored else batches

    def position(self) -> dict[str, Any]:
        return {"epoch": self._next_epoch - 1, "sharded": self._sharded.state_dict()}

    def seek(self, position: dict[str, Any]) -> None:
        """Go on after the same sample, even if the batches now have another size."""
        state, now = position["sharded"], self._sharded.state_dict()
        if state["batch_size"] != now["batch_size"]:
            samples = state["position"] * state["batch_size"]
            state = state | {name: now[name] for name in ("batch_size", "batches")}
            # The digest is of the batches as they were divided then.
            state |= {"position": math.ceil(samples / now["batch_size"]), "digest": None}
        self._sharded.load_state_dict(state)
        self._next_epoch, self._is_restored = position["epoch"], True
        if has_length(self) and state["position"] >= len(self):
            collections.deque(self, maxlen=0)  # The trainer goes on with the following epoch.


class EvaluationBatches(DataLoaderStateMixin):  # type: ignore[misc]
    """This view tells Accelerate which batch is the last, and how many samples that one has."""

    def __init__(self, loader: GlobalLoader) -> None:
        self._loader, self._drop_last = loader, loader.drop_last
        self.total_batch_size, self.gradient_state = loader.batch_size, GradientState()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            end = object()
            for batch, following in itertools.pairwise(itertools.chain(self._loader, [end])):
                self.end_of_dataloader = following is end
                if not has_length(self):
                    self.remainder = find_batch_size(batch) or -1
                yield batch
        finally:
            self.end()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _with_global_batches(
    loader: DataLoader[Any], config: DataLoaderConfiguration
) -> DataLoader[Any]:
    factor = ranks_per_batch(config)
    if loader.batch_size is None:
        if factor > 1:
            raise ArgumentError(
                "A loader without a batch_size cannot be given larger batches. Have it make the "
                "global batch, and pass accelerator_config={'split_batches': True}."
            )
        return loader
    sampler: Any = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    if isinstance(sampler, RandomSampler) and config.use_seedable_sampler:
        sampler = SeedableRandomSampler(
            sampler.data_source,
            sampler.replacement,
            sampler.num_samples,
            sampler.generator or torch.Generator(),
            data_seed=config.data_seed,
        )
    return DataLoader(
        loader.dataset,
        loader.batch_size * factor,
        sampler=sampler,
        drop_last=loader.drop_last,
        **{name: getattr(loader, name) for name in _KEPT_OPTIONS},
    )
