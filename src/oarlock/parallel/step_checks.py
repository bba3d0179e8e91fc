"""Registered checks run before any optimizer's step, on the parameters that the script gave it."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

from oarlock.base._torch import uncompiled

_checks: list[Callable[[optim.Optimizer], None]] = []
#: The global hook would see the shards of these optimizers, so their stepping code runs the checks.
SHARDED = weakref.WeakSet[optim.Optimizer]()


def add_check(check: Callable[[optim.Optimizer], None]) -> None:
    if not _checks:
        register_optimizer_step_pre_hook(_hook)
    if check not in _checks:
        _checks.append(check)
        # They communicate, so all ranks need one order.
        _checks.sort(key=lambda each: each.__module__)


def run_checks(optimizer: optim.Optimizer) -> None:
    for check in tuple(_checks):  # A check may add another.
        check(optimizer)


@unserializable_hook  # type: ignore[untyped-decorator]  # the mark of this package's own
def _hook(optimizer: optim.Optimizer, *_: Any) -> None:
    uncompiled(_run_unless_sharded)(optimizer)


def _run_unless_sharded(optimizer: optim.Optimizer) -> None:
    if optimizer not in SHARDED:
        run_checks(optimizer)
