"""While a `torch.nn.Module` is called with a variable, its use of its weights is recorded too."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from oarlock.program.static import names
from oarlock.program.static.record import is_symbolic
from oarlock.program.static.shapes import leaves_of
from oarlock.program.static.state import TENSOR_NAMES
from oarlock.program.static.torch_calls import RANDOM_FACTORIES, record_torch_call, writes_in_place
from oarlock.program.static.variable import FreeSize, Variable


class _Recording(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        leaves, kwargs = leaves_of((tuple(args), kwargs)), kwargs or {}
        if func in RANDOM_FACTORIES or any(isinstance(x, Variable | FreeSize) for x in leaves):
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
def follow_modules() -> Iterator[None]:
    outermost: list[nn.Module] = []
    recording = contextlib.ExitStack()

    def enter(module: nn.Module, args: Any) -> None:
        if not outermost and is_symbolic(args):
            _name_tensors(module)
            outermost.append(module)
            recording.enter_context(_Recording())

    def leave(module: nn.Module, *_: Any) -> None:
        if outermost and outermost[0] is module:
            outermost.clear()
            recording.close()

    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, always_call=True),
    ):
        yield


def _name_tensors(module: nn.Module) -> None:
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    if unnamed := {path: each for path, each in tensors if each not in TENSOR_NAMES}:
        prefix = names.generate(type(module).__name__)
        TENSOR_NAMES.update({each: f"{prefix}.{path}" for path, each in unnamed.items()})
