"""Compares a sharded step with the same step in one process."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oarlock.base.errors import VerificationError
from oarlock.base.random import forked, seed_only
from oarlock.engine.call import Call, Task
from oarlock.engine.runner import Runner
from oarlock.engine.state import ModelState
from oarlock.program import _torch, ops
from oarlock.program._torch import pytree
from oarlock.program.trees import flatten
from oarlock.tensor.api import annotations_go_to, on_every_rank

aten = torch.ops.aten

# Rounding, by the bytes of the narrowest float in use.
_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-7}
# A gradient that is zero but for rounding is measured against this share of the largest one.
_FLOOR = 1e-2
_MOST_FAULTS_LISTED = 10
_CONSTANT_DRAWS = {"bernoulli": 1, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5}

WITHOUT_RANDOMNESS = {ops.dropout_mask: lambda keep, **others: ops.dropout_mask(keep=1, **others)}
"""For our own operators, what `WithoutRandomness` does for ATen's."""


class WithoutRandomness(_torch.TorchDispatchMode):
    """Shards draw other values than one process does, so both draw constants: dropout keeps all."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        if func is aten.native_dropout.default:
            values, chance, trains = args
            kept = values / (1 - chance) if trains else values.clone()
            return kept, torch.ones_like(values, dtype=torch.bool)
        with forked(devices := _devices_of(args, kwargs or {})):
            seed_only(devices, 0)
            result = func(*args, **(kwargs or {}))
        constant = _CONSTANT_DRAWS.get(func.__name__.partition(".")[0].split("_")[0])
        return result if constant is None else result.fill_(constant)


def _devices_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.device]:
    """Where an operator may draw, with a GPU's number filled in."""
    asked = torch.empty(0, device=kwargs.get("device"))
    return [*{each.device for each in (asked, *args) if isinstance(each, Tensor)}]


def unfused_attention(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A GPU's kernels drop out within themselves, where `WithoutRandomness` cannot reach."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else contextlib.nullcontext()


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. An error is the norm of the difference, over the norm of the value."""

    #: For the results, and for each parameter's gradient.
    errors: dict[str, float]
    tolerance: float

    def __repr__(self) -> str:
        worst = max(self.errors, key=self.errors.__getitem__)
        return (
            f"{len(self.errors)} tensors agree with the unsharded step within {self.tolerance:g}. "
            f"The largest error is {self.errors[worst]:.1e}, in {worst}."
        )


def verify(
    task: Task, runner: Runner, state: ModelState, call: Call, loss_weight: float
) -> Verification:
    with forked([task.device]):
        returned, gradients = runner.rehearse(call, loss_weight)
        tensors = state.tensors()
        trained = state.trained(tensors) if call.mode == "train" else ()
        with runner.unsharded() as (model, stand_ins):
            # Whoever has kept a reference to a parameter reaches it as itself.
            wanted = {key: (stand_ins.get(id(tensors[key])), tensors[key]) for key in trained}
            expected, references = _unsharded(replace(task, model=model), call, wanted, loss_weight)
    ours, theirs = (_tensors_in(each) for each in (returned, expected))
    errors = {name: _error(ours[name], theirs[name], 0) for name in ours}
    floor = _FLOOR * max((float(each.norm()) for each in references.values()), default=0)
    for key, reference in references.items():
        own = on_every_rank(gradients[key]) if key in gradients else torch.zeros_like(reference)
        errors[f"the gradient of {key}"] = _error(own, reference, floor)
    widths = [
        x.itemsize for x in (*task.model.parameters(), *ours.values()) if x.is_floating_point()
    ]
    tolerance = _TOLERANCES[2 if task.strategy.amp.enable else max(min(widths, default=4), 2)]
    if faults := [f"{name} is off by {x:.1e}" for name, x in errors.items() if not x <= tolerance]:
        raise VerificationError(
            f"{len(faults)} of {len(errors)} tensors differ from the unsharded step's by more than "
            f"{tolerance:g} of their norm:\n  " + "\n  ".join(faults[:_MOST_FAULTS_LISTED])
        )
    return Verification(errors, tolerance)


def _unsharded(
    task: Task, call: Call, wanted: Mapping[str, tuple[Tensor | None, Tensor]], weight: float
) -> tuple[Any, dict[str, Tensor]]:
    batch = [on_every_rank(each.detach()).to(task.device, copy=True) for each in call.tensors]
    with contextlib.ExitStack() as stack:
        stack.enter_context(WithoutRandomness())
        stack.enter_context(annotations_go_to(lambda tensor, _: tensor))
        stack.enter_context(torch.set_grad_enabled(bool(wanted)))
        stack.enter_context(unfused_attention(task.device))
        # A GPU's backward would run in a thread that has not been told where annotations go.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        loss, returned = task.run(call, batch)
        if loss is None or not wanted:
            return returned, {}
        sources = [(key, x) for key, pair in wanted.items() for x in pair if x is not None]
        found = torch.autograd.grad(loss * weight, [x for _, x in sources], allow_unused=True)
    gradients = {key: torch.zeros(x.shape, dtype=x.dtype, device=x.device) for key, x in sources}
    for (key, _), gradient in zip(sources, found, strict=True):
        if gradient is not None:
            gradients[key] += on_every_rank(gradient)
    return returned, gradients


def _tensors_in(returned: Any) -> dict[str, Tensor]:
    leaves = pytree.tree_leaves_with_path(pytree.tree_map(_fields_of, returned))
    return {
        f"the result{pytree.keystr(path)}": x.detach()
        for path, x in leaves
        if isinstance(x, Tensor)
    }


def _fields_of(leaf: Any) -> Any:
    return flatten(leaf)[0] if is_dataclass(leaf) else leaf


def _error(own: Tensor, reference: Tensor, floor: float) -> float:
    own, reference = (x if x.is_complex() else x.double() for x in (own, reference))
    is_same = (own == reference) | (own.isnan() & reference.isnan())
    difference = float(torch.where(is_same, 0, own - reference).norm())
    scale = max(float(reference.nan_to_num(0, 0, 0).norm()), floor, 1e-30)
    return difference / scale
