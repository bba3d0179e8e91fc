"""While a `torch.nn.Module` is called with a variable, its use of its weights is recorded too."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from oarlock.base.errors import ArgumentError
from oarlock.compat.graph import names
from oarlock.compat.graph.building import CURRENT
from oarlock.compat.graph.eval_mode import ModuleCall
from oarlock.compat.graph.free_size import declared
from oarlock.compat.graph.record import is_symbolic, note_unfollowed_module
from oarlock.compat.graph.shapes import leaves_of
from oarlock.compat.graph.state import TENSOR_NAMES, adopted
from oarlock.compat.graph.torch_calls import RANDOM_FACTORIES, record_torch_call, writes_in_place
from oarlock.compat.graph.tracer import TRACER
from oarlock.compat.graph.variable import Variable


class _RecordAllCalls(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        leaves, kwargs = leaves_of((tuple(args), kwargs)), kwargs or {}
        if func in RANDOM_FACTORIES or is_symbolic(leaves):
            return record_torch_call(func, args, kwargs)
        state = [each for each in leaves if isinstance(each, Tensor) and each in TENSOR_NAMES]
        if state and func == Tensor.data.__get__ and not args[0].requires_grad:  # type: ignore[attr-defined]
            return args[0]  # so that a write to it is a write to the buffer
        if not (state and writes_in_place(func)):
            random = torch.get_rng_state()
            result = func(*args, **kwargs)
            tensors = [each for each in leaves_of(result) if isinstance(each, Tensor)]
            has_drawn = bool(kwargs.get("generator")) or not random.equal(torch.get_rng_state())
            if has_drawn and writes_in_place(func):
                _refuse_drawing_once(func, leaves)
                return result
            if not any(state or has_drawn or each.grad_fn for each in tensors):
                return result
        return record_torch_call(func, args, kwargs)


def _refuse_drawing_once(func: Any, leaves: Sequence[Any]) -> None:
    """Refuse a random fill, except of a parameter: a module built during the call may initialise
    it.
    """
    if not any(isinstance(each, nn.Parameter) for each in leaves):
        raise ArgumentError(
            f"{func.__name__} would fill a plain tensor once, and every run would get the same "
            "numbers. Use torch.rand, torch.randn or torch.bernoulli, which draw in each run."
        )


@contextlib.contextmanager
def _recording_call(module: nn.Module) -> Iterator[None]:
    """Record a module's call.

    What it assigns to a buffer is written into that buffer, for the next run to find.
    """
    slots = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
        if isinstance(buffer, Tensor)
    ]
    with recording_all_calls():
        yield
        with torch.no_grad():
            writes = [(x[2], value) for x in slots if (value := _assigned(*x)) is not None]
            for buffer, value in writes:
                buffer.copy_(value)


def _assigned(owner: nn.Module, name: str, buffer: Tensor) -> Any:
    """Return a copy of the buffer's new value, if it has one. The module gets the buffer back."""
    value = getattr(owner, name, None)
    if value is buffer or not isinstance(value, Tensor | Variable):
        return None
    if not isinstance(value, Variable) and value not in TENSOR_NAMES:
        return None  # a constant, such as a longer table of positions
    if declared(value.shape) == declared(buffer.shape):
        setattr(owner, name, buffer)
        return adopted(value).clone()
    if CURRENT.main.global_block().has_var(TENSOR_NAMES.get(buffer, "")):
        raise ArgumentError(
            f"{type(owner).__name__} gives its buffer {name} another shape, which a program cannot "
            "keep for its next run. Make it at its full size, and write into it."
        )
    return None


@contextlib.contextmanager
def recording_all_calls() -> Iterator[None]:
    was_in_module, TRACER.is_in_module = TRACER.is_in_module, True
    try:
        with _RecordAllCalls():
            yield
    finally:
        TRACER.is_in_module = was_in_module


@contextlib.contextmanager
def follow_modules() -> Iterator[None]:
    outermost: list[ModuleCall] = []
    recording = contextlib.ExitStack()

    def enter(module: nn.Module, args: Any) -> None:
        if not TRACER.is_in_module and is_symbolic(args):
            note_unfollowed_module()
            _name_tensors(module)
            outermost.append(call := ModuleCall(module, lambda: _recording_call(module)))
            recording.enter_context(_recording_call(module))
            recording.enter_context(call.watching())

    def leave(module: nn.Module, args: Any, *rest: Any) -> Any:
        """End the recording. After an error, PyTorch does not pass the keywords to this hook."""
        if not outermost or outermost[0].module is not module:
            return None
        call = outermost.pop()
        recording.close()
        return call.finished(args, *rest) if len(rest) == 2 else None

    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, with_kwargs=True, always_call=True),
    ):
        yield


def _name_tensors(module: nn.Module) -> None:
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    if unnamed := {path: each for path, each in tensors if each not in TENSOR_NAMES}:
        prefix = names.generate(type(module).__name__)
        TENSOR_NAMES.update({each: f"{prefix}.{path}" for path, each in unnamed.items()})
