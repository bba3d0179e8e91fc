"""`shard_optimizer` makes any `torch.optim` optimizer work on distributed parameters."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError, UsageError
from oarlock.parallel.casts import check_optimizer_casts
from oarlock.parallel.step_checks import run_checks
from oarlock.parallel.sync import weakly
from oarlock.parallel.update.by_layout import LayoutUpdate, ShardFn
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.parallel.update.replacement import follow_replaced
from oarlock.tensor.api import unshard_dtensor
from oarlock.tensor.dtensors import laid_out, layout_of
from oarlock.tensor.gather import whole_value

_accumulators: weakref.WeakSet["ShardedOptimizer"] = weakref.WeakSet()


class ShardedOptimizer(optim.Optimizer):
    """`shard_optimizer` returns this optimizer. It shares the inner one's groups and state."""

    # Schedulers insist on an Optimizer. All state is the inner one's, so super() is not called.
    def __init__(self, update: LayoutUpdate, accumulation_steps: int = 1) -> None:
        self._inner, self._update = update.optimizer, update
        self._accumulation_steps = accumulation_steps
        self._steps_asked = 0
        self._backward_passes: Counter[Tensor] = Counter()
        update.place_state()
        if accumulation_steps > 1:
            _accumulators.add(self)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Update the parameters, unless `gradient_accumulation_steps` says that it is too soon."""
        self._steps_asked += 1
        if self._is_accumulating():
            with torch.enable_grad():
                return closure() if closure else None
        run_checks(self._inner)
        loss = self._update.step(*[closure] if closure else [], **options)
        self._steps_asked = 0
        self._backward_passes.clear()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, unless they are still being accumulated."""
        if not self._is_accumulating():
            self._inner.zero_grad(set_to_none)
            self._backward_passes.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's state, and any gradients that are being accumulated."""
        if self._accumulation_steps == 1:
            return self._inner.state_dict()
        numbered = enumerate(parameters_of(self) if self._is_accumulating() else ())
        accumulated = {
            "steps": self._steps_asked,
            "passes": [self._backward_passes[each] for each in parameters_of(self)],
            "gradients": {index: x.grad for index, x in numbered if x.grad is not None},
        }
        return {**self._inner.state_dict(), "accumulated": accumulated}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` returns, or a plain optimizer's state for the same model."""
        check_optimizer_casts(self._inner, state_dict)
        self._inner.load_state_dict({k: x for k, x in state_dict.items() if k != "accumulated"})
        self._update.place_state()
        if self._accumulation_steps > 1:
            self._resume_accumulating(**state_dict.get("accumulated", {}))

    def empty_state(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        """Allocate state of the parameter's shape in its layout, for a checkpoint to fill."""
        return self._update.empty_state(parameter, name, dtype)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the inner optimizer."""
        self._inner.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        # A GradScaler asks this just before it unscales. Given a yes it would leave that to a fused
        # step, and pass the scale to this wrapper instead of to that step.
        if name == "_step_supports_amp_scaling" and self._is_accumulating():
            raise UsageError(
                "A GradScaler would unscale the same gradients again at each pass. Call its step "
                f"and update only after every {self._accumulation_steps} backward passes."
            )
        if name in ("_inner", "_step_supports_amp_scaling"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A script may reset the momentum by assigning a new `state`."""
        if name in ("state", "param_groups", "defaults"):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner!r})"

    def count_backward(self, parameter: Tensor) -> None:
        self._backward_passes[parameter] += 1

    def _is_accumulating(self) -> bool:
        so_far = max([self._steps_asked, *self._backward_passes.values()])
        return 0 < so_far < self._accumulation_steps

    def _resume_accumulating(
        self, steps: int = 0, passes: Sequence[int] = (), gradients: Mapping[int, Tensor] = {}
    ) -> None:
        self._steps_asked = steps
        self._backward_passes = +Counter(dict(zip(parameters_of(self), passes, strict=False)))
        for index, parameter in enumerate(parameters_of(self)):
            if (gradient := gradients.get(index)) is None:
                parameter.grad = None
            elif isinstance(parameter, DTensor):
                gradient = gradient.to(parameter.device, parameter.dtype)
                parameter.grad = laid_out(gradient, layout_of(parameter).reduced())
            else:
                parameter.grad = whole_value(gradient).to(parameter, copy=True)


def is_accumulating(parameter: Tensor) -> bool:
    """Return whether the parameter's optimizer expects more backward passes before it updates."""
    return any(
        parameter in each._backward_passes and each._is_accumulating() for each in _accumulators
    )


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, ShardedOptimizer):
        raise ArgumentError("This optimizer is sharded already.")
    if not isinstance(optimizer, optim.Optimizer):
        raise ArgumentTypeError(f"Expected a torch.optim optimizer, not {optimizer!r}.")
    follow_replaced(optimizer)


def shard_optimizer(
    optimizer: optim.Optimizer,
    shard_fn: ShardFn | None = None,
    gradient_accumulation_steps: int = 1,
) -> ShardedOptimizer:
    """Make an optimizer work on distributed parameters, with or without plain ones beside them.

    State that has its parameter's shape takes the parameter's layout. PyTorch's elementwise
    optimizers update each rank's piece. Any other gets whole tensors for the length of a step.

    Args:
        shard_fn: `shard_fn(name, parameter, state)` returns that state in the layout that it
            should have instead. The update then happens in that layout.
        gradient_accumulation_steps: `step` and `zero_grad` do nothing until this many backward
            passes have added up, so a loop may call them every time or only then. Gradients are
            summed, not averaged.
    """
    check_optimizer(optimizer)
    if type(gradient_accumulation_steps) is not int or gradient_accumulation_steps < 1:
        raise ArgumentError(
            f"gradient_accumulation_steps must be 1 or more, not {gradient_accumulation_steps!r}."
        )
    sharded = ShardedOptimizer(LayoutUpdate(optimizer, shard_fn), gradient_accumulation_steps)
    for parameter in (
        each for each in parameters_of(optimizer) if each.requires_grad and each.is_leaf
    ):
        if not isinstance(parameter, DTensor):
            # A plain parameter that was used beside distributed tensors gets such a gradient.
            parameter.register_hook(
                torch.utils.hooks.unserializable_hook(lambda g: unshard_dtensor(g))
            )
        if gradient_accumulation_steps > 1:
            parameter.register_post_accumulate_grad_hook(weakly(sharded.count_backward))
    return sharded
