"""This module holds a LoD during a run, with indices that let a kernel treat all
sequences at once.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.sparse.lod import Offsets


class Packing(NamedTuple):
    """A packing orders the rows step by step, and within a step puts the longest sequence first."""

    rows: Tensor
    #: This gives each row's position in that order.
    places: Tensor
    #: This says how many sequences reach each step.
    sizes: list[int]
    #: These are the sequences that are not empty, the longest first.
    sequences: Tensor


class Sequences:
    def __init__(self, levels: Offsets, device: torch.device) -> None:
        self.levels, self.device = levels, device
        self._offsets = np.asarray(levels[-1], np.int64)
        self.count, self.rows = len(self._offsets) - 1, int(self._offsets[-1])

    def with_lengths(self, lengths: Tensor) -> "Sequences":
        return Sequences([[0, *lengths.cumsum(0).tolist()]], self.device)

    @property
    def sizes(self) -> np.ndarray:
        return self._offsets[1:] - self._offsets[:-1]

    @functools.cached_property
    def has_one_row_each(self) -> bool:
        return self.rows == self.count and bool(self.sizes.all())

    @functools.cached_property
    def starts(self) -> Tensor:
        return torch.from_numpy(self._offsets[:-1]).to(self.device)

    @functools.cached_property
    def lengths(self) -> Tensor:
        return torch.from_numpy(self.sizes).to(self.device)

    @functools.cached_property
    def owners(self) -> Tensor:
        """Return each row's sequence."""
        return torch.repeat_interleave(self.lengths, output_size=self.rows)

    @functools.cached_property
    def steps(self) -> Tensor:
        """Return each row's position in its sequence."""
        return torch.arange(self.rows, device=self.device) - self.starts[self.owners]

    @functools.cached_property
    def steps_left(self) -> Tensor:
        """Return each row's position, counted from the end of its sequence."""
        return self.lengths[self.owners] - 1 - self.steps

    @functools.cached_property
    def forwards(self) -> Packing:
        return self._packing(self.steps)

    @functools.cached_property
    def backwards(self) -> Packing:
        return self._packing(self.steps_left)

    def _packing(self, steps: Tensor) -> Packing:
        longest_first, sizes = self.lengths.argsort(descending=True), steps.bincount()
        places = (sizes.cumsum(0) - sizes)[steps] + longest_first.argsort()[self.owners]
        listed = sizes.tolist()
        return Packing(places.argsort(), places, listed, longest_first[: max(listed, default=0)])
