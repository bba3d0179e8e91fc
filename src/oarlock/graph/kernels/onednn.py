"""Matmuls go through oneDNN on the CPUs where that is twice as fast as `torch.mm`.

PyTorch multiplies with MKL, which uses AVX-512 on Intel's processors alone. The choice follows from
the processor and the sizes, and never from a timing, so that replicas and reruns round alike.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock.graph._torch import onednn_linear
from oarlock.graph.program import TensorType

#: Below these, oneDNN's preparations take longer than it saves.
_LEAST_SIDE, _LEAST_MULTIPLICATIONS = 32, 2**22
#: oneDNN takes no `out`, and copies a left operand that is transposed. It is then given this many
#: rows at a time, so that the copies stay in the cache.
_ROWS_AT_A_TIME = 256


def is_onednn_faster() -> bool:
    return _is_mkl_held_back() and torch.backends.mkldnn.enabled  # type: ignore[return-value]


def faster_on(device: torch.device) -> dict[Any, Callable[..., Tensor]]:
    """Map ATen's operators to the functions that are faster on that device."""
    if device.type != "cpu" or not is_onednn_faster():
        return {}
    return {torch.ops.aten.mm.default: mm, torch.ops.aten.addmm.default: addmm}


def mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if not suits(left, right):
        return torch.mm(left, right, out=out)
    return _matmul(left, right, None, out)


def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    if factors or not suits(left, right) or bias.shape != right.shape[1:]:
        return torch.addmm(bias, left, right, **factors)
    return _matmul(left, right, bias.contiguous(), None)


class Affine(torch.autograd.Function):
    """This computes `left @ right`, plus a bias for each column, under autograd."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        for_left, for_right, _ = ctx.needs_input_grad
        ctx.save_for_backward(left if for_right else None, right if for_left else None)
        return mm(left, right) if bias is None else addmm(bias, left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        multiply: Any = torch.mm if torch.is_grad_enabled() else mm
        return (
            None if right is None else multiply(gradient, right.T),
            None if left is None else multiply(left.T, gradient),
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
        )


def suits(left: Tensor, right: Tensor) -> bool:
    """Tell whether oneDNN pays. With gaps in the right operand, it would use plain loops."""
    return (
        _is_worthwhile(left, right)
        and left.is_cpu
        and (right.is_contiguous() or right.T.is_contiguous())
    )


def workspace(left: TensorType, right: TensorType) -> int:
    """Count the bytes that `mm` copies when it is given `out`, or a strided left operand."""
    rows = min(left.shape[0], _ROWS_AT_A_TIME)
    return rows * sum(right.shape) * left.dtype.itemsize if _is_worthwhile(left, right) else 0


@functools.cache
def _is_mkl_held_back() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    )


def _is_worthwhile(left: Tensor | TensorType, right: Tensor | TensorType) -> bool:
    (rows, depth), columns = left.shape, right.shape[1]
    return (
        rows * depth * columns >= _LEAST_MULTIPLICATIONS
        and min(rows, depth, columns) >= _LEAST_SIDE
        and left.dtype is right.dtype is torch.float32
    )


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is None and (left.is_contiguous() or len(left) <= _ROWS_AT_A_TIME):
        return onednn_linear(left, right.T, bias)
    out = left.new_empty(len(left), right.shape[1]) if out is None else out
    for rows, place in zip(left.split(_ROWS_AT_A_TIME), out.split(_ROWS_AT_A_TIME), strict=True):
        place.copy_(onednn_linear(rows, right.T, bias))
    return out
