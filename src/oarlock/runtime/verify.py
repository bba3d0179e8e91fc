"""This module compares a sharded step with the same step in one process."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.base.dtypes import HALVES
from oarlock.base.errors import VerificationError
from oarlock.base.random import forked
from oarlock.graph._torch import TorchDispatchMode, pytree, tensor_tables
from oarlock.graph.capture.module_tensors import modules_in, replacing_tensors
from oarlock.graph.capture.trees import flatten
from oarlock.runtime.plain_draws import drawing_as_a_step
from oarlock.runtime.runner import Runner
from oarlock.runtime.state.model_state import ModelState
from oarlock.runtime.step.call import StepCall
from oarlock.runtime.step.substitution import Arguments
from oarlock.runtime.step.task import StepTask
from oarlock.tensor.api import annotations_go_to
from oarlock.tensor.gather import on_every_rank

# The tolerance for rounding depends on the bytes of the narrowest float in use.
_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-7}
# A gradient that is zero but for rounding is measured against this share of the largest one.
_FLOOR = 1e-2
_MOST_FAULTS_LISTED = 10


@dataclass(frozen=True, repr=False)
class Verification:
    """This is what `verify` found.

    An error is the norm of the difference over that of the value.
    """

    #: There is an error for each result, and for each parameter's gradient.
    errors: dict[str, float]
    tolerance: float

    def __repr__(self) -> str:
        worst = max(self.errors, key=self.errors.__getitem__)
        return (
            f"{len(self.errors)} tensors agree with the unsharded step within {self.tolerance:g}. "
            f"The largest error is {self.errors[worst]:.1e}, in {worst}."
        )


def verify(
    task: StepTask, runner: Runner, state: ModelState, call: StepCall, loss_weight: float
) -> Verification:
    with forked([task.device]):
        returned, gradients, seed = runner.dry_run(call, loss_weight)
        tensors = state.tensors()
        trained = state.trained(tensors) if call.mode == "train" else ()
        with _holding_copies(task.modules) as stand_ins, drawing_as_a_step(seed, task.device):
            # Whoever has kept a reference to a parameter reaches it as itself.
            wanted = {key: (stand_ins.get(id(tensors[key])), tensors[key]) for key in trained}
            with _DtypesInUse() as seen:
                expected, references = _unsharded(task, call, wanted, loss_weight)
    ours, theirs = (_tensors_in(each) for each in (returned, expected))
    errors = {name: _error(ours[name], theirs[name], 0) for name in ours}
    floor = _FLOOR * max((float(each.norm()) for each in references.values()), default=0)
    for key, reference in references.items():
        own = (
            on_every_rank(gradients[key]).to_dense()
            if key in gradients
            else torch.zeros_like(reference)
        )
        errors[f"the gradient of {key}"] = _error(own, reference, floor)
    dtypes = seen.dtypes | {x.dtype for x in gradients.values()}
    dtypes = (dtypes & {*HALVES}) | {x.dtype for x in (*task.model.parameters(), *ours.values())}
    widths = [each.itemsize for each in dtypes if each.is_floating_point]
    tolerance = _TOLERANCES[2 if task.strategy.amp.enable else max(min(widths, default=4), 2)]
    if faults := [f"{name} is off by {x:.1e}" for name, x in errors.items() if not x <= tolerance]:
        raise VerificationError(
            f"{len(faults)} of {len(errors)} tensors differ from the unsharded step's by more than "
            f"{tolerance:g} of their norm:\n  " + "\n  ".join(faults[:_MOST_FAULTS_LISTED])
        )
    return Verification(errors, tolerance)


class _DtypesInUse(TorchDispatchMode):
    """A model with float32 weights and results may still compute in 16 bits, under autocast."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if isinstance(result := func(*args, **(kwargs or {})), Tensor):
            self.dtypes.add(result.dtype)
        return result


@contextlib.contextmanager
def _holding_copies(roots: Sequence[nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Give the modules whole copies of their tensors, so that running them changes nothing."""
    copies: dict[int, Tensor] = {}
    for module in modules_in(roots):
        for each in (x for table in (vars(module), *tensor_tables(module)) for x in table.values()):
            if isinstance(each, Tensor) and id(each) not in copies:
                copy = on_every_rank(each.detach()).clone().requires_grad_(each.requires_grad)
                is_parameter = isinstance(each, nn.Parameter)
                copies[id(each)] = nn.Parameter(copy, each.requires_grad) if is_parameter else copy
    with replacing_tensors(roots, copies):
        yield copies


def _unsharded(
    task: StepTask,
    call: StepCall,
    wanted: Mapping[str, tuple[Tensor | None, Tensor]],
    weight: float,
) -> tuple[Any, dict[str, Tensor]]:
    batch = [on_every_rank(each.detach()).to(task.device, copy=True) for each in call.tensors]
    with contextlib.ExitStack() as stack:
        stack.enter_context(annotations_go_to(lambda tensor, _: tensor))
        stack.enter_context(torch.set_grad_enabled(bool(wanted)))
        # A GPU's backward would run in a thread that has not been told where annotations go.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        loss, returned = task.run(call.mode, Arguments(call, batch))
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
