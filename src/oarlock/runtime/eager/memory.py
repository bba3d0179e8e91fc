"""This module holds an eager step, whose activations no plan can foresee, to the memory limit."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import PlanError
from oarlock.base.sizes import format_size


class MemoryMeter:
    """The meter counts the tensors that the step's operators make, for as long as each lives."""

    def __init__(self, held: int, limit: int) -> None:
        """`held` is the number of bytes that the rank holds besides."""
        self._in_use, self._limit = held, limit
        self._alive: dict[int, weakref.ref[Any]] = {}

    def ignore(self, tensor: Tensor) -> None:
        """Leave out a tensor that `held` has counted already."""
        self._add(tensor.untyped_storage(), 0)

    def count(self, tensor: Tensor) -> None:
        if (
            tensor.layout is not torch.strided
            or id(memory := tensor.untyped_storage()) in self._alive
        ):
            return
        self._add(memory, memory.nbytes())
        if self._in_use > self._limit:
            raise PlanError(
                f"The step needs more than the memory_limit of {format_size(self._limit)} a rank, "
                "and was stopped before it changed anything. To need less, try a smaller batch "
                "with accumulation, recompute, a higher sharding.stage, or more ranks."
            )

    def _add(self, memory: torch.UntypedStorage, nbytes: int) -> None:
        freed = functools.partial(self._freed, id(memory), nbytes)
        self._alive[id(memory)] = weakref.ref(memory, freed)
        self._in_use += nbytes

    def _freed(self, key: int, nbytes: int, _: Any) -> None:
        self._alive.pop(key, None)
        self._in_use -= nbytes
