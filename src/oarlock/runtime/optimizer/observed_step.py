"""This module steps an optimizer whose hooks or own code read `.grad`, or run the model again."""

import inspect
import traceback
from typing import Any

import torch

from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.comm.pickles import all_gather_objects
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.parallel.update.step import Closure
from oarlock.runtime.optimizer.gradient_shards import Gradients
from oarlock.runtime.state.model_state import ModelState
from oarlock.tensor._torch import local_of

_CALLED_NONE = (
    "The optimizer's step has called None. If that is its closure, declare it as LBFGS does, with "
    "no default, and to_static will pass one: step(self, closure)."
)


class ObservedStep:
    """Only an optimizer that asks for a closure gets one: with it, some take another step."""

    def __init__(self, state: ModelState, gradients: Gradients) -> None:
        self._state, self._gradients = state, gradients
        self._needs_closure = state.optimizer is not None and _requires_closure(state.optimizer)

    def step(self, returned: Any, run_again: Closure) -> None:
        """Step the optimizer. `returned` is the result of the pass that has just run."""
        self._gradients.show()
        try:
            if not self._needs_closure:
                self._needs_closure = not self._step_alone()
            if self._needs_closure:
                self._step_with_closure(returned, run_again)
        finally:
            self._gradients.clear()

    def _step_alone(self) -> bool:
        """Step without a closure. Return False if it refuses, as SAM does by an assertion."""
        try:
            with torch.autocast(self._state.device.type, enabled=False):
                self._gradients.update.step()
        except Exception as error:
            if _asks_for_closure(error):
                return False
            if isinstance(error, TypeError) and "'NoneType' object is not callable" in str(error):
                raise UsageError(_CALLED_NONE) from error
            raise
        return True

    def _step_with_closure(self, returned: Any, run_again: Closure) -> None:
        """Step with a closure. If a later pass raises, the weights go back to where they were."""
        update, device = self._gradients.update, self._state.device.type
        before = {each: local_of(each).clone() for each in parameters_of(update.optimizer)}
        first_gradients, is_first = {each: each.grad for each in before}, True
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def has_moved() -> bool:
            own = any(not torch.equal(local_of(x), old) for x, old in before.items())
            return any(all_gather_objects(world.member_transport(None), own))

        def closure() -> Any:
            nonlocal returned, is_first
            # LBFGS starts by asking for the pass that has run, and BatchNorm would count it twice.
            is_known = is_first and all(x.grad is old for x, old in first_gradients.items())
            is_first = False
            first_gradients.clear()
            if has_moved() or not is_known:
                with torch.no_grad(), torch.autocast(device, *autocast):
                    self._gradients.clear()
                    returned = run_again()
            return returned[0] if isinstance(returned, tuple) else returned

        try:
            with torch.autocast(device, enabled=False):
                update.step(closure)
        except Exception:
            for each, old in before.items():
                local_of(each).copy_(old)
            raise


def _asks_for_closure(error: Exception) -> bool:
    is_bare = type(error) is AssertionError and not error.args
    words = traceback.extract_tb(error.__traceback__)[-1].line if is_bare else repr(error)
    return "closure" in str(words).lower()


def _requires_closure(optimizer: Any) -> bool:
    arguments = [*inspect.signature(type(optimizer).step).parameters.values()][1:2]
    return any(x.kind is x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in arguments)
