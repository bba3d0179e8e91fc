"""Captures a step of an unmodified module: forward, loss and backward, without data or weights."""

import contextlib
import os
import random
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from oarlock.base.errors import CaptureError, OarlockError, UnfitCallError
from oarlock.program import _torch
from oarlock.program._torch import pytree
from oarlock.program.attributes import lending
from oarlock.program.causal_masks import CausalMasks
from oarlock.program.program import Outputs, Program, Role, TensorType, type_of
from oarlock.program.recorder import FusedDropoutError, Recorder
from oarlock.program.trees import flatten

Step = Callable[[list[Tensor], Recorder], tuple[Tensor | None, Any]]
#: An attribute's name, and its values before and after forward.
_Change = tuple[str, Any, Any]

#: The input that multiplies the loss before backward.
LOSS_WEIGHT = "loss weight"
WAY_OUT = 'Strategy({"full_graph": False}) runs the same step eagerly.'
_NOT_THE_MODELS = tuple(
    f"{Path(each).parent}{os.sep}" for each in (torch.__file__, Path(__file__).parent)
)


@dataclass(frozen=True)
class Captured:
    program: Program
    #: The real tensors behind the inputs whose role is CONSTANT.
    constants: dict[str, Tensor]
    #: Puts the program's results back into the structure that the step returned.
    structure: Callable[[Sequence[Tensor]], Any]


def batch_key(index: int) -> str:
    return f"batch {index}"


def capture(
    step: Step,
    modules: Sequence[nn.Module],
    state: Mapping[str, Tensor],
    trained: Sequence[str],
    batch: Sequence[TensorType],
    device: torch.device,
) -> Captured:
    """Records `step(batch, recorder)`, which returns the loss to differentiate and its results.

    Args:
        state: The modules' parameters and buffers, and any other tensor that is trained.
        trained: The keys of those that get gradients.
    """
    with _explaining_failures():
        try:
            return _record(step, modules, state, trained, batch, device)
        except FusedDropoutError:
            with sdpa_kernel(SDPBackend.MATH):
                return _record(step, modules, state, trained, batch, device)


def _record(
    step: Step,
    modules: Sequence[nn.Module],
    state: Mapping[str, Tensor],
    trained: Sequence[str],
    batch: Sequence[TensorType],
    device: torch.device,
) -> Captured:
    recorder = Recorder()
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        _torch.portable_operators(),
        # Or a GPU's backward would run in a thread of its own, without this one's context.
        torch.autograd.set_multithreading_enabled(False),
        contextlib.ExitStack() as stack,
    ):
        torch.default_generator.manual_seed(0)
        stack.enter_context(_torch.fake_mode())
        fakes = {}
        for key, real in state.items():
            role = (
                Role.PARAMETER if isinstance(real, nn.Parameter) or key in trained else Role.BUFFER
            )
            fake = fakes[id(real)] = recorder.add_input(key, role, TensorType.of(real), device)
            fake.requires_grad_(real.requires_grad)
            recorder.stand_in(real, fake)
        inputs = [
            recorder.add_input(batch_key(i), Role.BATCH, x, device) for i, x in enumerate(batch)
        ]
        weight = recorder.add_input(
            LOSS_WEIGHT, Role.RUNTIME, TensorType((), torch.float32), device
        )
        reassigned = stack.enter_context(_faked(modules, fakes))
        stack.enter_context(_following_layers(modules[0], recorder))
        stack.enter_context(recorder)
        # In backward too, where checkpointing must repeat what forward did.
        stack.enter_context(CausalMasks(recorder))
        with torch.set_grad_enabled(bool(trained)), _refusing_python_randomness():
            loss, returned = step(inputs, recorder)
            _carry_over(reassigned(), recorder)
        # Before backward, in which activation checkpointing would update statistics a second time.
        updates = recorder.changed_inputs()
        leaves, spec = flatten(returned)
        results = [recorder.node(each) for each in leaves if isinstance(each, Tensor)]
        gradients = _backward(loss, weight, {key: state[key] for key in trained}, recorder)
        updates = recorder.changed_inputs() | updates
    program = recorder.program
    kept = {k: x for k, x in updates.items() if program.inputs[k].meta["role"] is not Role.BATCH}
    program.finish(Outputs(results, gradients, kept))
    program.remove_unused()
    program.device_type = device.type
    return Captured(program, recorder.constants, _restructuring(leaves, spec))


def _backward(
    loss: Tensor | None, weight: Tensor, trained: Mapping[str, Tensor], recorder: Recorder
) -> dict[str, fx.Node]:
    if not trained:
        return {}
    if loss is None or not loss.requires_grad:
        raise CaptureError("The loss does not depend on any of the optimizer's parameters")
    recorder.builder.begin_backward()
    # A tensor that no module holds, or that someone has kept, is reached as itself.
    sources = [each for key, real in trained.items() for each in (recorder.inputs[key], real)]
    with torch.enable_grad():
        found = torch.autograd.grad(loss, sources, weight.to(loss.dtype), allow_unused=True)
    gradients = {}
    for key, *pair in zip(trained, found[::2], found[1::2], strict=True):
        if terms := [each for each in pair if each is not None]:
            gradients[key] = recorder.node(sum(terms[1:], terms[0]))
    return gradients


def _carry_over(changes: Sequence[_Change], recorder: Recorder) -> None:
    """`self.x = f(self.x)` carries state from step to step, as writing into `x` does."""
    pairs = []
    for name, old, new in changes:
        if isinstance(old, Tensor) and isinstance(new, Tensor) and recorder.has_read(old):
            if type_of(recorder.node(old)) != TensorType.of(new):
                raise CaptureError(
                    "It replaces a tensor that it keeps by one of another shape or dtype"
                )
            pairs.append((old, new.detach().clone()))  # a new value may be another's old one
        elif _is_lost(old, new, recorder):
            warnings.warn(
                f"{name} changes in forward, but a captured step keeps it at {old}. Make it a "
                f"buffer, or: {WAY_OUT}",
                stacklevel=1,
            )
    with torch.no_grad():
        for old, new in pairs:
            old.copy_(new)


def _is_lost(old: Any, new: Any, recorder: Recorder) -> bool:
    """A counter, a flag, or a memory of the batch. A cache or a term for the loss is not missed."""
    if (
        old is None
        and isinstance(new, Tensor)
        and torch.is_grad_enabled()
        and not new.requires_grad
    ):
        reached = {recorder.node(new)}
        for node in reversed(recorder.program.graph.nodes):
            reached.update(node.all_input_nodes if node in reached else ())
        return any(each.meta.get("role") is Role.BATCH for each in reached)
    return {type(old), type(new)} <= {bool, int, float} and bool(new != old)


@contextlib.contextmanager
def _faked(
    roots: Sequence[nn.Module], fakes: Mapping[int, Tensor]
) -> Iterator[Callable[[], list[_Change]]]:
    """The modules hold fakes, and then all that they held before. It lists what was reassigned."""
    with lending(roots, fakes) as tables:
        faked = [dict(table) for _, table in tables]
        yield lambda: [
            (f"{type(module).__name__}.{name}", old, table[name])
            for (module, table), before in zip(tables, faked, strict=True)
            for name, old in before.items()
            if table.get(name, old) is not old
        ]


@contextlib.contextmanager
def _following_layers(model: nn.Module, recorder: Recorder) -> Iterator[None]:
    names = {each: name for name, each in model.named_modules()}
    stack = [""]
    builder = recorder.builder

    def enter(module: nn.Module, _: Any) -> None:
        stack.append(names.get(module, stack[-1]))
        builder.context["layer"] = stack[-1]
        recorder.begin_span()

    def leave(*_: Any) -> None:
        stack.pop()
        builder.context["layer"] = stack[-1]
        recorder.begin_span()

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


@contextlib.contextmanager
def _refusing_python_randomness() -> Iterator[None]:
    def state() -> Any:
        _, keys, *rest = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), rest

    before = state()
    yield
    if state() != before:
        raise CaptureError("It draws from Python's or NumPy's generator, and would do so only once")


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_ours = type(error) is CaptureError
        if isinstance(error, OarlockError) and not is_ours:
            raise
        libraries = (
            *_NOT_THE_MODELS,
            str(Path(sysconfig.get_path("stdlib"), "contextlib.py")),
            "<",
        )
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not each.filename.startswith(libraries)]
        where = f" At {own[-1].filename}:{own[-1].lineno}:\n    {own[-1].line}\n" if own else " "
        why = str(error) if is_ours else f"{type(error).__name__}: {error}"
        raise (CaptureError if is_ours else UnfitCallError)(
            f"The step cannot be captured.{where}{why.rstrip('.')}. {WAY_OUT}"
        ) from error


def _restructuring(leaves: list[Any], spec: Any) -> Callable[[Sequence[Tensor]], Any]:
    """An object that is not a container may hold fakes, as a cache does, and becomes None."""
    is_tensor = [isinstance(each, Tensor) for each in leaves]
    plain = [each if isinstance(each, int | float | str) else None for each in leaves]

    def structure(results: Sequence[Tensor]) -> Any:
        tensors = iter(results)
        filled = (next(tensors) if flag else x for flag, x in zip(is_tensor, plain, strict=True))
        return pytree.tree_unflatten(filled, spec)

    return structure
