"""This module finds plain parameters that are trained beside a wrapped or a distributed model.

A loss's temperature is one. Nothing averages its gradient, so its copies diverge if the ranks have
different samples.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor, optim

from oarlock.comm.transport import Transport
from oarlock.parallel.replica_checks.compare import ReplicaCheck
from oarlock.parallel.step_checks import add_check
from oarlock.parallel.sync import are_averaged
from oarlock.parallel.update.optimizers import parameters_of

WAY_OUT = (
    "An optimizer holds it, but no wrapper does, so nothing averages its gradient. Make it part of "
    "the wrapped module, or set no_sync = True on it if it is meant to differ."
)

#: This counts the steps of all optimizers that hold a wrapped or a distributed parameter.
_model_steps = 0
#: For every other optimizer, these are that count at its first step and at its last.
_spans = weakref.WeakKeyDictionary[optim.Optimizer, tuple[int, int]]()
#: These are the ids of the parameters that had a gradient at its last step.
_updated = weakref.WeakKeyDictionary[optim.Optimizer, set[int]]()


class UnwrappedCheck:
    """This check compares the plain parameters that have an optimizer of their own.

    It runs as part of a model's check, since one rank alone may step such an optimizer. An
    optimizer counts only once it has stepped both before and after a step of the model. One that
    lives for a single batch, as in an adversarial attack, rightly differs between the ranks.
    """

    def __init__(self) -> None:
        self._check, self._since = ReplicaCheck(WAY_OUT, repeats_gradients=True), _model_steps
        add_check(_note_step)

    def candidates(self) -> dict[str, Tensor]:
        """Return those that this rank has stepped since the last call, by name."""
        since, self._since = self._since, _model_steps
        optimizers = [x for x, (first, last) in _spans.items() if max(first, since) < last]
        return unwrapped(each for optimizer in optimizers for each in parameters_of(optimizer))

    def run(self, tensors: Mapping[str, Tensor], transport: Transport, step: int) -> None:
        if tensors:
            self._check.steps = step
            self._check.run(tensors, transport)


def unwrapped(parameters: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return those that are plain and trained, and should be equal on all ranks, by name."""
    found, counts = {}, Counter[object]()
    for each in dict.fromkeys(parameters):
        is_exempt = getattr(each, "no_sync", False) or hasattr(each, "placements")
        if each.requires_grad and not (is_exempt or are_averaged([each])):
            # A rank may have other parameters too, so each shape is numbered by itself.
            place = f"number {counts[each.shape]} of shape {list(each.shape)}"
            found[f"a plain parameter ({place})"] = each
            counts[each.shape] += 1
    return found


def was_updated(parameter: Tensor) -> bool:
    """Return whether an optimizer of its own had a gradient for it at its last step."""
    return any(id(parameter) in each for each in _updated.values())


def _note_step(optimizer: optim.Optimizer) -> None:
    global _model_steps
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if any(hasattr(each, "placements") or are_averaged([each]) for each in parameters):
        _model_steps += 1
    else:
        first, _ = _spans.get(optimizer, (_model_steps, 0))
        _spans[optimizer] = first, _model_steps
        _updated[optimizer] = {id(x) for x in parameters_of(optimizer) if x.grad is not None}
