"""PyTorch's private interfaces that tables use. Tried on 2.11 and 2.13."""

from collections.abc import Callable

import torch
from torch import Tensor


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def writes_to(tensor: Tensor) -> int:
    """It grows whenever the tensor is changed in place."""
    return tensor._version
