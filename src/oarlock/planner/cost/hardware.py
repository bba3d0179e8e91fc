"""A cluster with a rank on each of some of its devices: what talking along an axis then costs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock.cluster import rates
from oarlock.cluster.cluster import Cluster
from oarlock.cluster.volumes import ROUNDS

#: The Python around a collective, and around each of its tensors, in units of an operator's.
COLLECTIVE_OVERHEADS, _TENSOR_OVERHEADS = 15, 8


@dataclass(frozen=True)
class Hardware:
    cluster: Cluster
    #: The device at each place of a mesh, row by row.
    devices: tuple[int, ...]
    #: Whether a collective can run in the background.
    overlaps: bool
    _lines: dict[tuple[int, int], rates.LinkRates] = field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def size(self) -> int:
        return len(self.devices)

    @functools.cached_property
    def kernels(self) -> rates.KernelRates:
        return rates.kernels_of(self.cluster.devices[each] for each in self.devices)

    def line(self, mesh: Sequence[int], axis: int) -> rates.LinkRates:
        """`mesh` is the last axes. Its copies fill the devices, and all talk at once."""
        if (key := (mesh[axis], math.prod(mesh[axis + 1 :]))) not in self._lines:
            groups = np.reshape(self.devices, (-1, *key)).swapaxes(1, 2).reshape(-1, mesh[axis])
            self._lines[key] = rates.ring_of(self.cluster, groups.tolist())
        return self._lines[key]

    def between_stages(self, stages: int) -> rates.LinkRates:
        if (key := (stages, 0)) not in self._lines:
            onward = zip(self.devices, self.devices[self.size // stages :], strict=False)
            self._lines[key] = rates.messages_of(self.cluster, list(onward))
        return self._lines[key]

    def collective(
        self,
        name: str,
        mesh: Sequence[int],
        axis: int,
        nbytes: Any,
        starts: Any = 1,
        tensors: Any = 1,
    ) -> Any:
        """For numbers or arrays. `starts` is below one for a tensor that shares its collective."""
        line, ranks = self.line(mesh, axis), mesh[axis]
        sent = ROUNDS[name] * nbytes * (ranks - 1) / ranks
        return starts * line.latency + self.python(starts, tensors) + sent / line.bandwidth

    def python(self, starts: float, tensors: float) -> float:
        """An accelerator's host runs ahead of it, and costs only the launch."""
        calls = starts * COLLECTIVE_OVERHEADS + tensors * _TENSOR_OVERHEADS
        return (calls if self.kernels.is_cpu else starts) * self.kernels.overhead
