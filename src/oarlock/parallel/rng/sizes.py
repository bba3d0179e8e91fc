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

from oarlock.parallel.trees import leaves


class ModelSizes:
    """These are the sizes that a model's structure fixes."""

    def __init__(self, model: nn.Module) -> None:
        weights = (*model.parameters(), *model.buffers())
        self.shapes = {tuple(x.shape) for x in weights if not nn.parameter.is_lazy(x)}
        layer_counts = (len(list(each.children())) for each in model.modules())
        self.dims = {1, *itertools.chain(*self.shapes), *filter(None, layer_counts)}


class BatchSizes:
    """These are the sizes that one call of a model has learnt from its batch."""

    def __init__(self, model: ModelSizes, inputs: Sequence[Any]) -> None:
        self._model, self._inputs = model, inputs
        #: These hold the leading dims of each shape that was read, alone and flattened together.
        self._lengths: set[int] = set()
        #: A size may be computed from any of these numbers.
        self._factors: set[int] = set()
        #: This is true once the model has taken single samples out of its batch.
        self._loops_over_samples = False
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

    def note_indexed(self, tensor: Tensor) -> None:
        self._loops_over_samples |= any(each[0] == len(tensor) for each in self._input_shapes)

    def are_independent(self, shape: Sequence[int]) -> bool:
        """Return whether any other batch would have led to this shape too. In doubt, it is not."""
        if not self._lengths.isdisjoint(shape):
            return False
        wide = [each for each in shape if each != 1]
        if wide and self._loops_over_samples:
            return False
        if tuple(shape) in self._model.shapes:
            return True
        # The script may also know its batch size from a setting.
        lengths = {each[0] for each in self._input_shapes}
        if shape[1:] and not lengths.isdisjoint([shape[0], *wide]):
            return False
        unexplained = wide if wide[1:] else set(wide) - self._model.dims
        return not any(
            size in lengths or any(size % each == 0 for each in self._factors)
            for size in unexplained
        )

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
