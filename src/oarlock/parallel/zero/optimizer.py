"""The optimizer that `group_sharded_parallel` returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError
from oarlock.parallel.optimizer import ShardedOptimizer, StandIn
from oarlock.parallel.zero import rows
from oarlock.parallel.zero.sharding import Sharding
from oarlock.tensor._torch import local_of
from oarlock.tensor.dtensors import piece_of
from oarlock.tensor.layout import Layout


class ZeroOptimizer(ShardedOptimizer):
    """Updates each rank's rows, and then gathers the parameters that are kept whole."""

    def __init__(
        self,
        inner: optim.Optimizer,
        sharding: Sharding,
        batches: Sequence[Sequence[Tensor]],
        offload: bool,
    ) -> None:
        self._sharding = sharding
        self._whole_batches = batches
        self._offload = offload
        super().__init__(inner)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of the model's own parameters."""
        super().add_param_group(param_group)
        known = {each for batch in self._whole_batches for each in batch}
        if any(not (p in known or isinstance(p, DTensor)) for p in self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise ArgumentError("Only parameters of the sharded model can be added.")

    def _home(self, parameter: Tensor) -> Layout:
        return self._sharding.layout(parameter)

    def _device_of_update(self, parameter: Tensor) -> torch.device:
        return torch.device("cpu") if self._offload else parameter.device

    def _publish(self, stand_ins: list[StandIn]) -> None:
        if not self._elementwise:
            super()._publish(stand_ins)
            return
        pieces = {}
        for each in stand_ins:
            if each.value.grad is not None:
                own = pieces[each.parameter] = piece_of(each.parameter, each.layout)
                if own.data_ptr() != each.value.data_ptr():
                    own.copy_(each.value)
        for batch in self._whole_batches:
            changed = [each for each in batch if each in pieces]
            wholes = [local_of(each) for each in changed]
            rows.all_gather(self._sharding.transport, [pieces[each] for each in changed], wholes)
