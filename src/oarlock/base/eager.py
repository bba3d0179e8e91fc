"""These are Paddle's eager-mode helpers, built on PyTorch's tensors and autograd."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.base.dtypes import DTypeLike, to_torch_dtype
from oarlock.base.errors import ArgumentError, ArgumentTypeError

no_grad = torch.no_grad


def to_variable(
    value: Any,
    name: str | None = None,
    zero_copy: bool | None = None,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Make a tensor of an array, a list or a number. A tensor is returned as it is.

    An array is copied unless `zero_copy` is true. `name` is unused: PyTorch's tensors have none.

    >>> to_variable([[1, 2]], dtype="float32")
    tensor([[1., 2.]])
    """
    wanted = None if dtype is None else to_torch_dtype(dtype)
    if isinstance(value, Tensor):
        return value.to(dtype=wanted)
    try:
        if not isinstance(value, np.ndarray):
            tensor = torch.tensor(value, dtype=wanted)
        elif zero_copy:
            tensor = torch.from_numpy(value)
        else:
            # PyTorch takes neither negative strides nor the other byte order.
            native = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
            tensor = torch.from_numpy(native).to(dtype=wanted)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = ArgumentError if isinstance(error, ValueError) else ArgumentTypeError
        raise kind(f"to_variable cannot convert this {type(value).__name__}: {error}") from None
    if zero_copy and wanted not in (None, tensor.dtype):
        raise ArgumentError(f"zero_copy cannot turn {tensor.dtype} into {wanted}: that is a copy.")
    return tensor


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Tensor | Iterable[Tensor] | None = None,
) -> list[Tensor | None]:
    """Return the gradient of the sum of `outputs` with respect to each input. No `.grad` changes.

    A missing entry of `grad_outputs` stands for ones, so outputs need not be scalars. No gradient
    flows through `no_grad_vars`.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> grad(x * x, x)
    [tensor([2., 4.])]
    """
    if not only_inputs:
        raise ArgumentError("only_inputs=False is not supported, as in Paddle. Use backward().")
    outputs = as_list(outputs)
    given = [None] * len(outputs) if grad_outputs is None else as_list(grad_outputs)
    if len(given) != len(outputs):
        raise ArgumentError(f"There are {len(outputs)} outputs but {len(given)} grad_outputs.")
    seeds = [torch.ones_like(y) if dy is None else dy for y, dy in zip(outputs, given, strict=True)]
    with _gradients_stopped_at([] if no_grad_vars is None else as_list(no_grad_vars)):
        gradients = torch.autograd.grad(
            outputs, as_list(inputs), seeds, retain_graph, create_graph, allow_unused=allow_unused
        )
    return list(gradients)


def as_list(given: Any) -> list[Any]:
    """Return an argument that takes one or several items as a list.

    A name, a tensor or a variable counts as one item.
    """
    is_one = isinstance(given, str) or hasattr(given, "shape") or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


@contextmanager
def _gradients_stopped_at(tensors: list[Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for tensor in tensors:
            if tensor.requires_grad:
                hooks.enter_context(tensor.register_hook(torch.zeros_like))
        yield
