"""The planner and checkpoints learn here what they need of an optimizer before its first step."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from oarlock.parallel.update._torch import without_global_hooks, without_hooks
from oarlock.parallel.update.optimizers import (
    is_elementwise,
    is_muon,
    parameters_of,
    steps_on_shards,
    with_inner,
)
from oarlock.planner.lowering.problem import OptimizerTraits
from oarlock.runtime.optimizer.combined import members_of
from oarlock.runtime.state.model_state import ModelState

_SAMPLE_SHAPE = (16, 16)


def is_fused(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> bool:
    """Return whether the group runs fused, which Adam does unless the user has chosen a kernel."""
    is_adam = isinstance(optimizer, optim.Adam) and is_elementwise(optimizer)
    if group.get("fused") is not None or not is_adam:
        return bool(group.get("fused"))
    is_unsaid = group["foreach"] is None and not group["differentiable"]
    return is_unsaid and all(map(Tensor.is_floating_point, group["params"]))


def sample_state(optimizer: Any, group: Mapping[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """Return the state that a parameter of this shape gets, by stepping a copy of the optimizer."""
    if inner := with_inner(optimizer)[1:]:  # its twin would step the real ones
        sharing = (x for x in inner if x.state is optimizer.state and not with_inner(x)[1:])
        return next((sample_state(each, group, shape) for each in sharing), {})
    parameter, twin = torch.zeros(shape, device="cpu"), without_hooks(optimizer)
    parameter.grad = torch.ones_like(parameter)
    if isinstance(optimizer, optim.Adagrad):  # the one that makes its state when it is made
        return {"step": torch.zeros(()), "sum": parameter}
    vars(twin).update({name: _own_copy(value) for name, value in vars(twin).items()})
    settings = {name: _own_copy(value) for name, value in group.items()}
    settings |= {name: None for name in ("fused", "foreach", "capturable") if name in group}
    twin.param_groups, twin.state = [{**settings, "params": [parameter]}], defaultdict(dict)
    # If it fails, the real step will say why.
    with torch.random.fork_rng([]), without_global_hooks(), contextlib.suppress(Exception):
        twin.step()
    return dict(twin.state[parameter])


def _own_copy(value: Any) -> Any:
    """Copy an attribute, since a step may count itself in any of them or draw from a generator."""
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def traits_of(state: ModelState, accumulates: bool) -> OptimizerTraits:
    if not (members := members_of(state.optimizer)):
        return OptimizerTraits(dict.fromkeys(state.trained(state.tensors()), 0))
    tensors = state.tensors()
    keys = {id(tensors[key]): key for key in state.trained(tensors)}
    multiples: dict[str, float] = dict.fromkeys(keys.values(), 0)
    for each in (inner for member in members for inner in with_inner(member)):
        for group in each.param_groups:
            multiple = _state_multiple(each, group)
            for key in (keys[id(x)] for x in group["params"] if id(x) in keys):
                multiples[key] += multiple
    # The planner counts Muon's temporaries by themselves.
    fused = all(is_muon(x) or is_fused(x, group) for x in members for group in x.param_groups)
    policy = state.policy
    masters = tuple(k for k in multiples if policy.dtype_of_update(tensors[k]) != tensors[k].dtype)
    for key in masters:
        multiples[key] = 2 * (multiples[key] + 1)
    traits = OptimizerTraits(
        multiples,
        gathered=_keys_in((x for x in members if not steps_on_shards(x)), tensors),
        orthogonalized=_keys_in(filter(is_muon, members), tensors),
        is_fused=fused,
        accumulates=accumulates,
        reduce_dtype=policy.reduce_dtype,
        with_masters=masters,
    )
    return traits.offloaded() if policy.host else traits


def _keys_in(
    optimizers: Iterable[optim.Optimizer], tensors: Mapping[str, Tensor]
) -> tuple[str, ...]:
    theirs = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
    return tuple(key for key, each in tensors.items() if id(each) in theirs)


def _state_multiple(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> int:
    if with_inner(optimizer)[1:]:
        return 1  # SAM and Lookahead each keep a copy of the weights
    sample = sample_state(optimizer, group, _SAMPLE_SHAPE).values()
    return sum(isinstance(each, Tensor) and each.shape == _SAMPLE_SHAPE for each in sample)
