"""This room's use of PyTorch's private interfaces. Tried on 2.11 and 2.13."""

from collections.abc import Callable

import torch


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the backward pass now under way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_reaches_every_leaf() -> bool:
    """False inside `torch.autograd.grad`, and inside `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())
