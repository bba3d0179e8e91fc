"""This module gives a step's state as one flat dict, as Paddle's `DistModel.state_dict` does."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from oarlock.base.casts import check_cast, may_overflow
from oarlock.base.errors import ArgumentError, unknown_name
from oarlock.checkpoint.master_weights import MASTER
from oarlock.parallel.update.master_weights import cast_state
from oarlock.parallel.update.optimizers import parameters_of, steps_on_shards
from oarlock.runtime.optimizer.combined import members_of
from oarlock.runtime.optimizer.traits import sample_state
from oarlock.runtime.state.model_state import ModelState
from oarlock.runtime.state.update_policy import UpdatePolicy
from oarlock.tensor import aliases
from oarlock.tensor.gather import on_every_rank
from oarlock.tensor.patches import fill_from

_SAMPLE_SHAPE = (2, 3)


def optimizer_state(state: ModelState, optimizer: Any) -> dict[str, Tensor]:
    """Return the optimizer's state. Before its first step, that is zeros for a load to fill."""
    return {key: value for key, _, _, value in _entries(state, optimizer)}


def _entries(state: ModelState, optimizer: Any) -> Iterator[tuple[str, Tensor, str, Tensor]]:
    tensors = state.tensors()
    keys = {id(tensors[key]): key for key in state.trained(tensors)}
    for member, group in ((x, group) for x in members_of(optimizer) for group in x.param_groups):
        sample = functools.cache(functools.partial(sample_state, member, group))
        for parameter in (each for each in group["params"] if id(each) in keys):
            own = dict(member.state.get(parameter, {}))
            shape = _SAMPLE_SHAPE if steps_on_shards(member) else parameter.shape
            room = functools.partial(_zeros_for, optimizer, parameter, state.policy)
            for name, like in () if own else sample(shape).items():
                if not isinstance(like, Tensor) or like.shape != shape:
                    own[name] = torch.zeros_like(torch.as_tensor(like))
                else:
                    own[name] = room(name)
            if state.policy.has_master(parameter) and MASTER not in own:
                cast_state(own, parameter, state.policy.dtype_of_update(parameter))
                own[MASTER] = room(MASTER)  # where it stays zero, the parameter takes its place
            for name, value in own.items():
                if isinstance(value, Tensor | int | float):
                    key = f"optimizer.{keys[id(parameter)]}.{name}"
                    yield key, parameter, name, torch.as_tensor(value)


def _zeros_for(optimizer: Any, parameter: Tensor, policy: UpdatePolicy, name: str) -> Tensor:
    place: Callable[..., Tensor] | None = getattr(optimizer, "empty_state", None)
    dtype = policy.dtype_of_update(parameter)
    room = place(parameter, name, dtype) if place else torch.empty_like(parameter, dtype=dtype)
    return room.detach().zero_()


def load(state: ModelState, optimizer: optim.Optimizer | None, given: Mapping[str, Any]) -> None:
    """Load any of the keys, from tensors in any layout. Nothing changes unless all of them fit."""
    entries = [] if optimizer is None else list(_entries(state, optimizer))
    # These are the tensors themselves, whose versions tell what no longer needs initialising.
    targets = {
        **state.model.state_dict(keep_vars=True),
        **{key: value for key, _, _, value in entries},
    }
    # A step without master weights drops them. Under another plan, offloading may have made some.
    spare = {f"optimizer.{key}.{MASTER}" for key in state.trained(state.tensors())} - {*targets}
    given = {key: value for key, value in given.items() if key not in spare}
    for key, value in given.items():
        if key not in targets:
            raise unknown_name("key", key, targets)
        if isinstance(targets[key], Tensor) and targets[key].shape != torch.as_tensor(value).shape:
            raise ArgumentError(
                f"{key} has shape {list(targets[key].shape)}, not {list(value.shape)}."
            )
        if isinstance(targets[key], Tensor):
            value, dtype = torch.as_tensor(value).detach(), targets[key].dtype
            if may_overflow(value.dtype, dtype):
                check_cast(key, on_every_rank(value), dtype)
    for key, value in given.items():
        if not isinstance(target := targets[key], Tensor):
            state.model.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
            continue
        fill_from(target, on_every_rank(torch.as_tensor(value).detach()), key)
        aliases.after_write([target])
    loaded: dict[Tensor, dict[str, Tensor]] = {}
    for key, parameter, name, value in entries:
        if key in given:
            loaded.setdefault(parameter, {})[name] = value
    if optimizer is not None and loaded:
        for member in members_of(optimizer):
            for parameter in filter(loaded.__contains__, parameters_of(member)):
                member.state[parameter].update(values := loaded[parameter])
                if values.get("step") == 0 and not isinstance(member, optim.Adagrad):
                    del member.state[parameter]  # it had taken no step, and starts as it would have
        optimizer.load_state_dict(optimizer.state_dict())
