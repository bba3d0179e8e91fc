"""A checkpoint lacks the gradients that a loop accumulates, so a forced save waits for the step."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

from oarlock.base._torch import uncompiled
from oarlock.checkpoint.state.live import branches_of

_steps = 0


class Accumulation:
    """This tells whether a loop is between two updates, if it is asked in each iteration."""

    def __init__(self) -> None:
        _count_steps()
        self._seen = _steps

    def has_stepped(self) -> bool:
        """Return whether any optimizer has stepped since the last call."""
        seen, self._seen = self._seen, _steps
        return seen != _steps


def has_gradients(state: Any) -> bool:
    """Return whether an optimizer in the state has any. A placeholder of `to_static` is none."""
    groups = (group for each in _optimizers(state) for group in each.param_groups)
    gradients = (each.grad for group in groups for each in group["params"])
    return any(type(each) is Tensor or hasattr(each, "placements") for each in gradients)


def _optimizers(state: Any) -> Iterator[optim.Optimizer]:
    if isinstance(state, optim.Optimizer):
        yield state
    for each in (branches_of(state) or {}).values():
        yield from _optimizers(each)


@functools.cache
def _count_steps() -> None:
    register_optimizer_step_pre_hook(unserializable_hook(lambda *_: uncompiled(_count)()))


def _count() -> None:
    global _steps
    _steps += 1
