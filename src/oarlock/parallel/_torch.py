"""This room's use of PyTorch's private interfaces. Tried on 2.11 and 2.13."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the backward pass now under way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_reaches_every_leaf() -> bool:
    """False inside `torch.autograd.grad`, and inside `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


class Interceptor(TorchDispatchMode):
    """Sees this thread's operators between `start` and `stop`.

    Unlike a `with` block these touch only thread-local state, which autograd restores after each
    node, so an error between the two leaves nothing behind.
    """

    def intercept(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.intercept(func, args, kwargs or {})
