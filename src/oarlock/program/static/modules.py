"""While a `torch.nn.Module` is called with a variable, its use of its weights is recorded too."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from oarlock.program.static import names
from oarlock.program.static.building import NOW
from oarlock.program.static.eval_mode import ModuleCall
from oarlock.program.static.record import is_symbolic, note_unfollowed_module
from oarlock.program.static.shapes import leaves_of
from oarlock.program.static.state import TENSOR_NAMES
from oarlock.program.static.torch_calls import RANDOM_FACTORIES, record_torch_call, writes_in_place


class _Recording(TorchFunctionMode):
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
            result = func(*args, **kwargs)
            tensors = (each for each in leaves_of(result) if isinstance(each, Tensor))
            if not any(state or each.grad_fn for each in tensors):
                return result
        return record_torch_call(func, args, kwargs)


@contextlib.contextmanager
def recording_all_calls() -> Iterator[None]:
    was_in_module, NOW.is_in_module = NOW.is_in_module, True
    try:
        with _Recording():
            yield
    finally:
        NOW.is_in_module = was_in_module


@contextlib.contextmanager
def follow_modules() -> Iterator[None]:
    outermost: list[ModuleCall] = []
    recording = contextlib.ExitStack()

    def enter(module: nn.Module, args: Any) -> None:
        if not NOW.is_in_module and is_symbolic(args):
            note_unfollowed_module()
            _name_tensors(module)
            outermost.append(call := ModuleCall(module, recording_all_calls))
            recording.enter_context(recording_all_calls())
            recording.enter_context(call.watching())

    def leave(module: nn.Module, args: Any, *rest: Any) -> Any:
        """After an error it is not given the keywords."""
        if not outermost or outermost[0].module is not module:
            return None
        recording.close()
        call = outermost.pop()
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
