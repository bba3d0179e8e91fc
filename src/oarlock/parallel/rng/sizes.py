"""This module works out whether the size of a draw can have come from the batch.

A size is a Python int, and carries no provenance. But a model can learn a size from its batch only
by reading it, and such reads are visible. A size that no read explains is the same for any batch.
"""

import itertools
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from oarlock.parallel.rng.samples import Samples
from oarlock.parallel.trees import leaves


class ModelSizes:
    """These are the sizes that a model's structure fixes."""

    def __init__(self, model: nn.Module) -> None:
        weights = (*model.parameters(), *model.buffers())
        self.shapes = {tuple(x.shape) for x in weights if not nn.parameter.is_lazy(x)}
        layers = list(model.modules())
        self.layer_counts = {len(list(each.children())) for each in layers} - {0}
        self.dims = {1, *itertools.chain(*self.shapes), *self.layer_counts}
        #: The samples lie along one of this many leading dims of the inputs.
        self.sample_dims = 1 + any(vars(each).get("batch_first") is False for each in layers)


class BatchSizes:
    """These are the sizes that one call of a model has learnt from its batch."""

    def __init__(self, model: ModelSizes, inputs: Sequence[Any], loaded: int | None) -> None:
        self._model, self._inputs, self._loaded = model, inputs, loaded
        #: These hold the leading dims of each shape that was read, alone and flattened together.
        self._lengths: set[int] = set()
        #: A size may be computed from any of these numbers.
        self._factors: set[int] = set()
        # Python reads from these inputs without calling PyTorch.
        for each in (*inputs, *leaves(inputs)):
            if isinstance(each, np.ndarray):
                self.note_read(each.shape)
            elif type(each) in (int, list):
                self.note_read([each if type(each) is int else len(each)])

    def note_read(self, shape: Sequence[int]) -> None:
        self._lengths.update(itertools.accumulate(shape, operator.mul))
        self._factors.update(each for dim, each in enumerate(shape) if each > (dim > 0))

    def note_inputs_read(self) -> None:
        for each in self._input_shapes:
            self.note_read(each)

    def note_values_read(self) -> None:
        """Note that Python has got a tensor's values, from which it may compute any size."""
        self._factors.add(1)

    @cached_property
    def samples(self) -> Samples:
        found = Samples.of(self._input_shapes, self._model.sample_dims, self._loaded)
        lengths = {len(each) for each in self._inputs if type(each) is list}
        return found._replace(counts=lengths.union(found.counts))

    def are_independent(self, shape: Sequence[int], may_be_read: bool = True) -> bool:
        """Return whether any other batch would have led to this shape too. In doubt, it is not."""
        if may_be_read and not self._lengths.isdisjoint(shape):
            return False
        if tuple(shape) in self._model.shapes:
            return True
        # The script may also know its batch size from a setting.
        wide, lengths = [each for each in shape if each != 1], set(self.samples.counts)
        if shape[1:] and not lengths.isdisjoint([shape[0], *wide]):
            return False
        unexplained = wide if wide[1:] else set(wide) - self._model.dims
        factors = self._factors if may_be_read else ()
        return not any(x in lengths or any(x % each == 0 for each in factors) for x in unexplained)

    @property
    def is_count_read(self) -> bool:
        return not self._lengths.isdisjoint(self.samples.counts)

    def counts_layers(self, shape: Sequence[int]) -> bool:
        return len(shape) == 1 and shape[0] > 1 and shape[0] in self._model.layer_counts

    def can_be_fixed(self, shape: Sequence[int], batch: Tensor | None = None) -> bool:
        """Return whether the model or the samples themselves have each of these sizes."""
        others = set(batch.shape[1:] if batch is not None else ()).difference(self.samples.counts)
        return others.union(self._model.dims, self.samples.widths).issuperset(shape)

    def are_of_model(self, shape: Sequence[int], is_of_tensor: bool) -> bool:
        """This stricter test serves in compiled code, whose reads and tensors cannot be seen."""
        self.note_inputs_read()
        if is_of_tensor and shape and tuple(shape) not in self._model.shapes:
            return False
        return self._model.dims.issuperset(shape) and self.are_independent(shape)

    @cached_property
    def _input_shapes(self) -> list[Sequence[int]]:
        tensors = (each for each in leaves(self._inputs) if isinstance(each, Tensor))
        return [each.shape for each in tensors if each.ndim and not each.is_nested]
