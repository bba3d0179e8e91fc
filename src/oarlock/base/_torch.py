"""This module holds the package's uses of PyTorch's private interfaces, tried on 2.11 to 2.14."""

import functools
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils.worker import _worker_loop

from oarlock.base.errors import NotFiniteError


def tensors_in(tree: object) -> list[torch.Tensor]:
    """Return the tensors anywhere in nested tuples, lists, dicts and model outputs."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@functools.cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """Return the positions and names of the arguments that the operator writes to.

    Batch norm writes to its running statistics, although its schema does not say so.
    """
    is_batch_norm = "batch_norm" in operator.name() and "backward" not in operator.name()
    return tuple(
        (index, each.name)
        for index, each in enumerate(operator._schema.arguments)
        if each.is_write or (is_batch_norm and each.name in ("running_mean", "running_var"))
    )


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    written: list[torch.Tensor] = []
    for index, name in written_arguments(operator):
        if (value := args[index] if index < len(args) else kwargs.get(name)) is not None:
            written += value if isinstance(value, list | tuple) else [value]
    return written


def attach_hooks_again(leaf: torch.Tensor) -> None:
    """Register a leaf's hooks again. Swapping two tensors leaves them where autograd cannot see."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(leaf, table):
            setattr(leaf, table, hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the backward pass that is now under way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_backward() -> int:
    """Return a number for the innermost backward pass under way, or -1 outside any."""
    return int(torch._C._current_graph_task_id())


def in_backward() -> bool:
    return current_backward() != -1


#: This tells whether a profiler is recording this thread.
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def ignoring_subclasses() -> AbstractContextManager[None]:
    """This context manager keeps every tensor's `__torch_function__` from being called."""
    return torch._C.DisableTorchFunctionSubclass()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a function from `torch.compile`, without importing the compiler if it is unused."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def version_of(tensor: torch.Tensor) -> int:
    """Return the counter that grows whenever the tensor is changed in place."""
    return tensor._version


def is_loader_worker() -> bool:
    """Return whether this is a loader's worker. `get_worker_info` learns that too late."""
    return getattr(multiprocessing.current_process(), "_target", None) is _worker_loop


_before_assignment: list[Callable[[torch.Tensor, torch.Tensor], None]] = []


def intercept_data_assignment(before: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Call `before(tensor, data)` in `tensor.data = data`, if either has its own dispatch."""
    _register_assignment_kernel()
    if before not in _before_assignment:
        _before_assignment.append(before)


@functools.cache
def _register_assignment_kernel() -> torch.library.Library:
    """Register the kernel through which an assignment to `.data` can be seen.

    The assignment is no operator, and swaps only the memory of the outer tensors. But it first asks
    an operator whether the two are compatible, and an operator can be given a kernel.
    """

    def are_compatible(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            compatible = torch._has_compatible_shallow_copy_type(tensor, data)
        with torch.no_grad():
            for before in _before_assignment if compatible else ():
                before(tensor, data)
        return compatible

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", are_compatible, "PythonTLSSnapshot")
    return library


class NanCheck(TorchDispatchMode):
    """This mode stops at the first operator, forward or backward, to give a NaN or an infinity."""

    def __init__(self) -> None:
        super().__init__()
        self._on = False

    def switch(self, on: bool) -> None:
        if on and not self._on:
            self.__enter__()
        elif self._on and not on:
            self.__exit__(None, None, None)
        self._on = on

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Uninitialised memory may hold anything, and a view computes nothing.
        if func.is_view or func.namespace != "aten" or "empty" in func.__name__:
            return func(*args, **(kwargs or {}))
        # An infinity that the program supplied, as attention masks do, is not a fault.
        given_infinity = any(map(_is_infinite, tree_leaves((args, kwargs))))
        result = func(*args, **(kwargs or {}))
        for output in filter(_holds_floats, tensors_in(result)):
            if output.isnan().any():
                raise NotFiniteError(f"{func} produced a NaN (FLAGS_check_nan_inf is set).")
            if not given_infinity and output.isinf().any():
                raise NotFiniteError(f"{func} produced an infinity (FLAGS_check_nan_inf is set).")
        return result


def _holds_floats(tensor: torch.Tensor) -> bool:
    readable = tensor.layout is torch.strided and not (tensor.is_meta or is_fake(tensor))
    return readable and tensor.is_floating_point() and tensor.element_size() > 1


def _is_infinite(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return _holds_floats(value) and bool(value.isinf().any())
    return isinstance(value, float) and abs(value) == torch.inf
