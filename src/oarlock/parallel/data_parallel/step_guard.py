"""The guard refuses an optimizer's step on gradients that differ between ranks, or once did."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, optim

from oarlock.base._torch import in_backward
from oarlock.base.errors import UsageError
from oarlock.comm.transport import Transport
from oarlock.parallel.replica_checks.compare import ReplicaCheck, compare, described
from oarlock.parallel.replica_checks.unwrapped import WAY_OUT, unwrapped
from oarlock.parallel.step_checks import add_check
from oarlock.parallel.sync import GradientSync
from oarlock.parallel.update.optimizers import parameters_of

_guards: weakref.WeakValueDictionary[int, "StepGuard"] = weakref.WeakValueDictionary()


class StepGuard:
    """A guard compares each `.grad` that is not the one that the last average left.

    It may be right all the same, as the script may have scaled the average, or taken one itself.
    Nor can it be averaged now, as the script may have clipped it.
    """

    def __init__(self, sync: GradientSync, transport: Transport) -> None:
        self.names: Mapping[Any, str] = {}
        self._sync, self._transport = weakref.ref(sync), transport
        self._averages: dict[Tensor, Callable[[], Tensor | None]] = {}
        self._checks = weakref.WeakKeyDictionary[optim.Optimizer, ReplicaCheck]()
        _guards[max(_guards, default=0) + 1] = self
        add_check(_check)

    def note_local(self, parameter: Tensor) -> None:
        self._averages.pop(parameter, None)

    def note_averaged(self, parameters: Iterable[Tensor]) -> None:
        self._averages.update({each: weakref.ref(each.grad) for each in parameters})

    def before_step(self, parameters: Iterable[Tensor]) -> None:
        if (sync := self._sync()) is None or self._transport.closed:
            return
        averages = {} if sync.in_progress else self._averages
        suspects = {
            self.names[each]: gradient
            for each in parameters
            if (gradient := each.grad) is not None
            and gradient is not averages.get(each, _nothing)()
            and each in self.names
        }
        if not suspects:
            return
        if sync.in_progress and in_backward():
            raise UsageError(
                f"An optimizer steps inside backward, before the gradient of {min(suspects)} has "
                "been averaged. Step in a hook from register_post_accumulate_grad_hook, which "
                "waits for the average, or after backward()."
            )
        if differences := compare(suspects, self._transport):
            raise UsageError(
                f"The optimizer would step on a gradient that has not been averaged: that of "
                f"{described(differences)}. Run the last forward before each step outside "
                "no_sync(), at the end of an epoch too. Average a gradient from "
                "torch.autograd.grad with dist.all_reduce before you assign it."
            )

    def compare_unwrapped(self, optimizer: optim.Optimizer, parameters: Sequence[Tensor]) -> None:
        """Compare the parameters that the optimizer steps beside the module's own."""
        if optimizer not in self._checks:
            self._checks[optimizer] = ReplicaCheck(WAY_OUT, repeats_gradients=True)
        check = self._checks[optimizer]
        if not check.is_due() or self._sync() is None or self._transport.closed:
            return
        if any(each in self.names for each in parameters) and (found := unwrapped(parameters)):
            check.run(found, self._transport)


def _nothing() -> None:
    return None


def _check(optimizer: optim.Optimizer) -> None:
    for guard in list(_guards.values()):
        parameters = parameters_of(optimizer)
        guard.before_step(parameters)
        guard.compare_unwrapped(optimizer, parameters)
