"""A prepared optimizer updates each parameter where its own model's plan has it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from oarlock.parallel.update import _torch
from oarlock.parallel.update.by_layout import LayoutUpdate
from oarlock.parallel.update.gathered import with_aliases_in_step
from oarlock.parallel.update.optimizers import parameters_of, steps_on_shards
from oarlock.parallel.update.step import Closure
from oarlock.runtime.optimizer.planned_update import PlannedUpdate
from oarlock.runtime.prepared.model import MODELS, PreparedModel


class JointUpdate(LayoutUpdate):
    """An optimizer may have the parameters of several models, and some of none.

    If it can update shards, a twin of it steps each model's part, and it steps the rest itself.
    Any other is stepped as one, on whole tensors.
    """

    def __init__(self, optimizer: optim.Optimizer) -> None:
        super().__init__(optimizer)
        self._updates: dict[PreparedModel, PlannedUpdate] = {}

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        for model in self._parts():
            model.before_update()
        if steps_on_shards(self.optimizer):
            loss = self._step_by_parts(closure)
        else:
            loss = self._step_as_one(closure, **options)
        # Some kernels write without counting it, and a backward that comes too late must raise.
        stepped = [each for each in parameters_of(self.optimizer) if each.grad is not None]
        torch.autograd.graph.increment_version(stepped)
        for model in self._parts():
            model.runner.note_state()
            if model.runner.meter.has_counted:  # or another optimizer has just ended the step
                model.runner.meter.end_step()
        return loss

    def place_state(self) -> None:
        """The next step places it, by the plan that there is then."""

    def empty_state(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        for model in MODELS.values():
            if any(each is parameter for each in model.state):
                return model.state.empty_state(parameter, name, dtype)
        return super().empty_state(parameter, name, dtype)

    def device_of_state(self) -> torch.device:
        devices = (model.state.device_of_update() for model in self._parts())
        return next(devices, parameters_of(self.optimizer)[0].device)

    def _step_by_parts(self, closure: Closure | None) -> Any:
        """The twins step after the script's last pre-hook, and so no hook sees a shard."""

        def step_twins(optimizer: optim.Optimizer, *_: Any) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            parts = {model: ids for model, ids in self._parts().items() if model.is_placed}
            with _torch.without_global_hooks():
                for model, ids in parts.items():
                    self._step_twin(model, ids)
            restoring.enter_context(_without(optimizer, set().union(*parts.values())))
            return ((optimizer, lambda: loss), {}) if closure else None

        with (
            contextlib.ExitStack() as restoring,
            self.optimizer.register_step_pre_hook(step_twins),
            _torch.register_first_post_hook(self.optimizer, lambda *_: restoring.close()),
        ):
            return self.optimizer.step(closure) if closure else self.optimizer.step()

    @torch.no_grad()
    def _step_twin(self, model: PreparedModel, ids: set[int]) -> None:
        update = self._update_of(model, is_twin=True)
        twin, groups = update.optimizer, self.optimizer.param_groups
        twin.state = self.optimizer.state
        twin.param_groups = [{**x, "params": _among(x["params"], ids, True)} for x in groups]
        with (
            with_aliases_in_step(parameters := parameters_of(twin)),
            torch.autocast(model.state.device.type, enabled=False),
        ):
            gradients = ((each, each.grad) for each in parameters)
            update.step_on({id(x): update.shard_of(x, y) for x, y in gradients if y is not None})

    def _step_as_one(self, closure: Closure | None, **options: Any) -> Any:
        if closure and not all(model.runner.is_sharding_fixed for model in self._parts()):
            closure = _evaluated_now(closure)  # Its first call may replace the parameters.
        parts, args = self._parts(), [closure] * bool(closure)
        for model, ids in parts.items():
            if model.is_placed and len(ids) == len(parameters_of(self.optimizer)):
                return self._update_of(model, is_twin=False).step(*args, **options)
        return super().step(*args, **options)

    def _parts(self) -> dict[PreparedModel, set[int]]:
        """Return the ids of the optimizer's parameters in each model that has any."""
        own = set(map(id, parameters_of(self.optimizer)))
        found = {model: own.intersection(map(id, model.state)) for model in MODELS.values()}
        return {model: ids for model, ids in found.items() if ids}

    def _update_of(self, model: PreparedModel, is_twin: bool) -> PlannedUpdate:
        state, update, plan = model.state, self._updates.get(model), model.runner.plan
        if (
            update is None
            or update.parameter_shardings is not state.parameter_shardings
            or update.device is not state.policy.host
        ):
            assert state.mesh and plan  # noqa: PT018
            optimizer = _torch.without_hooks(self.optimizer) if is_twin else self.optimizer
            update = PlannedUpdate(state, optimizer, state.mesh, plan.bucket_bytes)
            self._updates[model] = update
        return update


def _among(parameters: Sequence[Tensor], ids: set[int], is_in: bool) -> list[Tensor]:
    return [each for each in parameters if (id(each) in ids) == is_in]


@contextlib.contextmanager
def _without(optimizer: optim.Optimizer, ids: set[int]) -> Iterator[None]:
    before = [(group, group["params"]) for group in optimizer.param_groups]
    for group, parameters in before:
        group["params"] = _among(parameters, ids, False)
    try:
        yield
    finally:
        for group, parameters in before:
            group["params"] = parameters


def _evaluated_now(closure: Closure) -> Closure:
    """Call it, and return a closure whose first call only repeats that result."""
    with torch.enable_grad():
        first = [closure()]
    return lambda: first.pop() if first else closure()
