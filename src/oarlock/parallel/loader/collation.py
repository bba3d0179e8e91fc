"""This module calls a loader's `collate_fn`, and learns the structure of its batches."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert

from oarlock.base.errors import ArgumentError
from oarlock.parallel._torch import pinned
from oarlock.parallel.loader import columns
from oarlock.parallel.loader.columns import Schema
from oarlock.parallel.loader.communicator import Communicator
from oarlock.parallel.loader.randomness import (
    generators_in,
    restore_generators,
    seed_all,
    undisturbed,
)
from oarlock.parallel.loader.readers import GlobalSamples


class Collation:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._function, self._pins = loader.collate_fn, loader.pin_memory
        #: This is true if the dataset's items are batches themselves.
        self.is_ready_made = loader.batch_sampler is None
        #: This is true if collating some samples provably gives their slice of the global batch.
        self.is_default = self._function is default_collate and not self.is_ready_made
        self.roots = {"collate_fn": self._function}
        self._generators = [*generators_in(self.roots).values()]
        self._probed: Schema | None = None
        #: These are the saved states of generators that `collate_fn` has yet to create.
        self._pending: str | None = None

    def __call__(self, samples: GlobalSamples) -> Any:
        if states := self._pending:
            # Its first call would make them anew, as transformers' collators do.
            with undisturbed([]):
                self._function(samples.take(range(samples.total)))
            self._pending = None
            restore_generators(self.roots, states)
        return self._function(samples.take(range(samples.total)))

    def resume(self, states: str) -> None:
        """Restore the generators of `collate_fn` from what `generator_states` returned."""
        if json.loads(states).keys() - generators_in(self.roots).keys():
            self._pending = states
        restore_generators(self.roots, states)

    def seeded(self, samples: GlobalSamples, seed: int) -> Any:
        """Collate the samples as a worker would, with random numbers of the batch's own."""
        with undisturbed(self._generators):
            seed_all(seed, self._generators)
            return self(samples)

    def aside(self, samples: GlobalSamples, positions: Sequence[int], seed: int) -> Any:
        """Collate a batch that one process would not have made, and leave no trace of doing so."""
        generators = [*generators_in(self.roots).values()]
        with undisturbed(generators, [self._function]):
            seed_all(seed, generators)
            return self._function(samples.take(positions))

    def finished(self, batch: Any) -> Any:
        """Convert and pin a batch that has been sharded."""
        if self._function is default_convert:
            batch = default_convert(batch)
        return pinned(batch) if self._pins else batch

    def schema(
        self, batch: Any, samples: GlobalSamples | None, comm: Communicator | None
    ) -> "Schema | None":
        """Return the batch's schema, or None if it shows no samples.

        Pass `comm` only if all ranks have this same batch.
        """
        if self.is_default:
            return columns.default_schema(batch)
        if samples is None:
            return columns.ready_made_schema(batch)
        if batch is None:
            return None
        known = self._probed
        is_told = known is not None and not columns.can_be_sliced(known)
        if known is None or not (is_told or columns.count_samples(known, batch) is not None):

            def probe() -> "Schema | None":
                return columns.probed_schema(lambda *x: self.aside(samples, *x), samples.total)

            known = comm.first(probe()) if comm else probe()
            self._probed = known or self._probed
        return known

    def emptied(self, batch: Any, schema: "Schema | None") -> Any:
        """Return a batch like this one, but without samples."""
        for each in (schema, columns.default_schema(batch)):
            # The schema does not fit.
            with contextlib.suppress(LookupError, TypeError, AttributeError):
                if each is not None:
                    return columns.sliced(each, batch, range(0))
        raise ArgumentError(
            f"A rank has no samples, and no empty {type(batch).__name__} can be made for it. "
            "Pass drop_last=True, and a batch_size of at least the number of ranks."
        )
