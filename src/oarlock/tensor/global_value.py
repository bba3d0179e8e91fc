"""This module lets distributed tensors meet the runtime's own kind of sharded tensor."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class GlobalValue(Tensor):
    """Such a tensor has its global shape, and its dispatch takes distributed operands too."""

    @classmethod
    @abstractmethod
    def dispatch(cls, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operator that has such a tensor among its operands."""

    def unsharded(self) -> Tensor:
        """Return a plain copy, through which gradients flow back. All ranks must call it."""
        return torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(self)
