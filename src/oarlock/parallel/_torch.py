"""This module holds the package's uses of private PyTorch interfaces (2.11, 2.13 and 2.14)."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: `torch.distributions` draws through these.
DISTRIBUTION_SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)


def backward_reaches_every_leaf() -> bool:
    """Return whether this is a plain backward pass.

    It is not inside `backward(inputs=...)`, nor in `torch.autograd.grad` but for a leaf's hooks.
    """
    return bool(torch.autograd._is_checkpoint_valid())


def is_accumulating() -> bool:
    """Return, in a parameter's hook, whether the gradient goes to `.grad` or `autograd.grad`."""
    try:
        return bool(torch._C._will_engine_execute_node(torch._C._current_autograd_node()))
    except RuntimeError:  # PyTorch does not answer for a leaf in `autograd.grad`.
        return False


def is_in_custom_function() -> bool:
    """Return whether the caller is in the `forward` of a `torch.autograd.Function`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    everyones = torch.nn.modules.module
    tables = (module._forward_pre_hooks, module._forward_hooks)
    shared = (everyones._global_forward_pre_hooks, everyones._global_forward_hooks)
    return [hook for table in (*tables, *shared) for hook in table.values()]


#: Inside this context, no mode and no subclass sees a call.
ignoring_overrides = torch._C.DisableTorchFunction


def is_intercepted() -> bool:
    """Return whether a dispatch mode is active, as it is while a step is traced."""
    return bool(torch._C._len_torch_dispatch_stack())


def show_compiled_draws_to_modes() -> None:
    """Eager code shows these calls to a mode, but the compiler's table of such calls lacks them."""
    variables = sys.modules.get("torch._dynamo.variables.torch")
    if table := getattr(variables, "get_overridable_functions", None):
        table().update((torch.rand_like, torch.randn_like, torch.randint_like))


def never_compiled_alone(function: _Function) -> _Function:
    """Let `torch.compile` inline the function, but not compile it when eager code calls it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def evaluated_at_compile_time(function: _Function) -> _Function:
    """This is `torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_static(shape: Sequence[int]) -> bool:
    """Return whether the graph that is being compiled is specialized on this shape."""
    return all(map(torch.fx.experimental.symbolic_shapes.has_static_value, shape))


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def push_unscoped_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Activate a mode outside any `with` block, unless that of another mode would then pop it."""
    modes = torch.overrides._get_current_function_mode_stack()
    if all(isinstance(each, DeviceContext) for each in modes):
        torch._C._push_on_torch_function_stack(mode)


def remove_modes(is_chosen: Callable[[Any], bool]) -> None:
    """Deactivate some of this thread's torch function modes, wherever they are on the stack."""
    if count := torch._C._len_torch_function_stack():
        for each in reversed([torch._C._pop_torch_function_stack() for _ in range(count)]):
            if not is_chosen(each):
                torch._C._push_on_torch_function_stack(each)


def overload_with_generator(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the overload that takes a generator, if this is a random operator on the CPU."""
    if (overload := _overload_with_generator(operator)) is None:
        return None
    devices = [kwargs.get("device"), *(getattr(each, "device", None) for each in args)]
    return overload if all(each is None or each.type == "cpu" for each in devices) else None


@functools.cache
def _overload_with_generator(operator: Any) -> Any:
    def others(overload: Any) -> list[str]:
        return [f"{x.type} {x.name}" for x in overload._schema.arguments if x.name != "generator"]

    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    packet = operator.overloadpacket
    for each in (getattr(packet, name) for name in packet.overloads()):
        if len(each._schema.arguments) > len(others(each)) and others(each) == others(operator):
            return each
    return None


def output_shapes(node: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the results of the operator that this autograd node differentiates."""
    return [(-1,) if each.is_nested_tensor else tuple(each.shape) for each in node._input_metadata]


def unit_gradient(node: Any) -> torch.Tensor:
    """Return ones that are like the only result of this autograd node's operator."""
    (result,) = node._input_metadata
    return torch.ones(result.shape, dtype=result.dtype, device=result.device)


def saved(node: Any, argument: str) -> Any:
    """Return what an autograd node has saved of its operator's argument, or None."""
    return getattr(node, f"_saved_{argument}", None)


def pinned(batch: Any) -> Any:
    """Return the batch as a `DataLoader` with `pin_memory` would yield it."""
    return pin_memory(batch) if torch.accelerator.is_available() else batch


def set_worker_dataset(dataset: Any) -> None:
    """Set `get_worker_info().dataset` in a worker whose loader holds a wrapper of the dataset."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def keep_out_of_compiled_graphs(*kinds: type[torch.Tensor]) -> None:
    """`torch.compile` would trace them as their base class, without their `__torch_function__`."""
    torch._dynamo.config.nontraceable_tensor_subclasses.update(kinds)


def gradient_hooks(tensor: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the tables of the hooks that run before and after the gradient is accumulated."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return {} if before is None else before, {} if after is None else after


def replace_gradient_hooks(tensor: torch.Tensor, tables: Sequence[OrderedDict[int, Any]]) -> None:
    """Install two tables, in the order in which `gradient_hooks` returns them."""
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = tables


def snapshot_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that shares the tensor's memory until either of them is written to."""
    return torch._lazy_clone(tensor.detach())


def shares_memory(tensor: torch.Tensor, snapshot: torch.Tensor) -> bool:
    """Unlike `data_ptr`, this does not count as a write."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return bool(address(tensor) == address(snapshot) and tensor.stride() == snapshot.stride())


def users_of(storage: torch.UntypedStorage) -> int:
    """Return a count that grows with each tensor or array that lies in the storage."""
    return int(torch._C._storage_Use_Count(storage._cdata))


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


class Interceptor(TorchDispatchMode):
    """An interceptor sees this thread's operators between `start` and `stop`.

    Unlike a `with` block these touch only thread-local state, which autograd restores after each
    node, so an error between the two leaves nothing behind.
    """

    def intercept(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.intercept(func, args, kwargs or {})


def is_transformed() -> bool:
    """Return whether `vmap` or another of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def is_drawing_for_each_row() -> bool:
    """Return whether a `vmap` with `randomness="different"` is running."""
    functorch = torch._C._functorch
    return any(
        each.key() == functorch.TransformType.Vmap
        and functorch.CVmapInterpreterPtr(each).randomness() == functorch.RandomnessType.Different
        for each in functorch.get_interpreter_stack() or ()
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one is a view of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


class _InterceptedParameters(dict[str, Any]):
    read: Callable[[torch.Tensor], torch.Tensor]

    def __getitem__(self, name: str) -> Any:
        return self.read(super().__getitem__(name))


def intercept_parameter_reads(
    module: torch.nn.Module, read: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """`module.weight` becomes `read(weight)`. `parameters()` and `state_dict()` are unaffected."""
    parameters = module._parameters = _InterceptedParameters(module._parameters)
    parameters.read = read


def stop_intercepting(module: torch.nn.Module, owner: object) -> None:
    """Undo `intercept_parameter_reads`, and remove `owner`'s forward hooks."""
    module._parameters = dict(module._parameters.items())
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, x in table.items() if getattr(x, "__self__", None) is owner]:
            del table[key]
            module._forward_hooks_always_called.pop(key, None)


def current_saved_tensors_hooks() -> Any:
    """Return the innermost pair of pack and unpack hooks, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def scaler_over_pieces(
    scaler: torch.amp.GradScaler,
    piece_of: Callable[[torch.Tensor], torch.Tensor],
    agree: Callable[[torch.Tensor], object],
) -> torch.amp.GradScaler:
    """Return a scaler that shares `scaler`'s state, and unscales the shards of gradients.

    It calls `agree` so that all ranks learn whether any shard overflowed.
    """

    class ShardedScaler(type(scaler)):  # type: ignore[misc]
        def _unscale_grads_(
            self, optimizer: Any, inverse: Any, found: Any, allow_fp16: bool
        ) -> Any:
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            pieces = [piece_of(each.grad) for each in parameters if each.grad is not None]
            holders = [piece.detach() for piece in pieces]
            for holder, piece in zip(holders, pieces, strict=True):
                holder.grad = piece
            stand_in = SimpleNamespace(param_groups=[{"params": holders}])
            by_device = super()._unscale_grads_(stand_in, inverse, found, allow_fp16)
            for overflowed in by_device.values():
                agree(overflowed)
            return by_device

    sharded: torch.amp.GradScaler = object.__new__(ShardedScaler)
    sharded.__dict__ = scaler.__dict__
    return sharded
