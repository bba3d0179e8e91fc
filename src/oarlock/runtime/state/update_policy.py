"""The update policy says in which dtypes and where the gradients are summed and applied."""

from dataclasses import dataclass

import torch
from torch import Tensor, optim

from oarlock.base.dtypes import HALVES, to_torch_dtype
from oarlock.parallel.update.master_weights import can_have_masters, master_dtype
from oarlock.planner.strategy import Strategy


@dataclass(frozen=True)
class UpdatePolicy:
    #: Gradients of at most 32 bits are summed in this dtype, over ranks and micro-batches.
    reduce_dtype: torch.dtype = torch.float32
    #: A 16-bit parameter is updated through a float32 master weight.
    keeps_masters: bool = False
    #: If the optimizer's state is offloaded, it lies and is updated on this device.
    host: torch.device | None = None

    @staticmethod
    def of(strategy: Strategy, optimizer: optim.Optimizer | None) -> "UpdatePolicy":
        keeps_masters = strategy.master_weights and bool(optimizer and can_have_masters(optimizer))
        return UpdatePolicy(to_torch_dtype(strategy.reduce_dtype), keeps_masters)

    def has_master(self, parameter: Tensor) -> bool:
        """Tell whether the optimizer steps on a copy of the parameter that lies in its state."""
        return self.host is not None or (self.keeps_masters and parameter.dtype in HALVES)

    def dtype_of_update(self, parameter: Tensor) -> torch.dtype:
        return master_dtype(parameter.dtype) if self.keeps_masters else parameter.dtype
