"""These are stride-safe variants of operators whose kernels assume their operands' strides.

PyTorch arranges the strides before it calls such a kernel, but resharding does not keep them, and
most of these kernels would silently misread an operand. The variants are composite operators, so
Inductor sees through them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock.graph.kernels import attention

aten = torch.ops.aten

#: This maps each of ATen's operators to the variant of the same name that takes any strides.
STRIDE_SAFE: dict[Any, Any] = {}
#: This maps each variant to its function, which a caller may use without the dispatcher.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_LIBRARY = torch.library.Library("oarlock", "FRAGMENT")


def _stride_safe(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
        STRIDE_SAFE[getattr(aten, name).default] = variant = getattr(
            torch.ops.oarlock, name
        ).default
        FUNCTIONS[variant] = function
        return function

    return register


def _memory_format(image: Tensor) -> torch.memory_format:
    """Return the image's own memory format if a kernel has a path for it, or else contiguous."""
    last = torch.channels_last if image.dim() == 4 else torch.channels_last_3d
    return (
        last
        if image.is_cpu and image.is_contiguous(memory_format=last)
        else torch.contiguous_format
    )


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


def _dense_unless_batched(*volumes: Tensor) -> list[Tensor]:
    """The kernel may take a single volume for channels-last images, even by a dim of one."""
    return [x if x.dim() == 5 else x.clone(memory_format=torch.contiguous_format) for x in volumes]


@_stride_safe(
    "native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW,"
    " int group, float eps) -> (Tensor, Tensor, Tensor)"
)
def _group_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    input = input.contiguous(memory_format=_memory_format(input))
    return aten.native_group_norm.default(input, *_dense(weight, bias), *rest)


@_stride_safe(
    "native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd,"
    " Tensor? weight, SymInt N, SymInt C, SymInt HxW, int group, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)"
)
def _group_norm_backward(gradient: Tensor, input: Tensor, *rest: Any) -> Any:
    images = (each.contiguous(memory_format=_memory_format(input)) for each in (gradient, input))
    return aten.native_group_norm_backward.default(*images, *_dense(*rest[:3]), *rest[3:])


@_stride_safe(
    "native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape,"
    " Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)"
)
def _layer_norm_backward(*given: Any) -> Any:
    return aten.native_layer_norm_backward.default(*given[:3], *_dense(*given[3:5]), *given[5:])


@_stride_safe(
    "nll_loss2d_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight,"
    " int reduction, SymInt ignore_index, Tensor total_weight) -> Tensor"
)
def _nll_loss2d_backward(gradient: Tensor, scores: Tensor, *rest: Any) -> Any:
    return aten.nll_loss2d_backward.default(gradient, scores.contiguous(), *rest)


@_stride_safe(
    "max_pool3d_with_indices(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0,"
    " int[3] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)"
)
def _max_pool3d(volumes: Tensor, *rest: Any) -> Any:
    return aten.max_pool3d_with_indices.default(*_dense_unless_batched(volumes), *rest)


@_stride_safe(
    "max_pool3d_with_indices_backward(Tensor grad_output, Tensor self, int[3] kernel_size,"
    " int[3] stride, int[3] padding, int[3] dilation, bool ceil_mode, Tensor indices) -> Tensor"
)
def _max_pool3d_backward(*given: Any) -> Any:
    gradient, volumes, indices = _dense_unless_batched(*given[:2], given[-1])
    return aten.max_pool3d_with_indices_backward.default(gradient, volumes, *given[2:-1], indices)


@_stride_safe(
    "adaptive_max_pool3d_backward(Tensor grad_output, Tensor self, Tensor indices) -> Tensor"
)
def _adaptive_max_pool3d_backward(*given: Tensor) -> Any:
    return aten.adaptive_max_pool3d_backward.default(*_dense(*given))


@_stride_safe("_pdist_forward(Tensor self, float p=2) -> Tensor")
def _pdist(points: Tensor, *rest: Any) -> Any:
    return aten._pdist_forward.default(points.contiguous(), *rest)


@_stride_safe("_pdist_backward(Tensor grad, Tensor self, float p, Tensor pdist) -> Tensor")
def _pdist_backward(gradient: Tensor, points: Tensor, p: float, distances: Tensor) -> Any:
    return aten._pdist_backward.default(gradient, points.contiguous(), p, distances.contiguous())


@_stride_safe("linalg_matrix_exp(Tensor self) -> Tensor")
def _matrix_exp(matrices: Tensor) -> Any:
    return aten.linalg_matrix_exp.default(matrices.contiguous())


@_stride_safe(
    "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False)"
    " -> Tensor"
)
def _lu_solve(factors: Tensor, pivots: Tensor, right: Tensor, **named: Any) -> Any:
    """The kernel reads even the stride of a dim of one, which `contiguous` leaves as it is."""
    columns, pivots = (x.clone(memory_format=torch.contiguous_format) for x in (factors.mT, pivots))
    return aten.linalg_lu_solve.default(columns.mT, pivots, right, **named)


_stride_safe(
    "_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value,"
    " float dropout_p=0., bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None)"
    " -> (Tensor, Tensor)"
)(attention.on_cpu)
_stride_safe(
    "_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query,"
    " Tensor key, Tensor value, Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *,"
    " Tensor? attn_mask=None, float? scale=None) -> (Tensor, Tensor, Tensor)"
)(attention.on_cpu_backward)
_stride_safe(
    "_scaled_dot_product_efficient_attention(Tensor query, Tensor key, Tensor value,"
    " Tensor? attn_bias, bool compute_log_sumexp, float dropout_p=0., bool is_causal=False, *,"
    " float? scale=None) -> (Tensor, Tensor, Tensor, Tensor)"
)(attention.efficient)
_stride_safe(
    "_scaled_dot_product_efficient_attention_backward(Tensor grad_out_, Tensor query, Tensor key,"
    " Tensor value, Tensor? attn_bias, Tensor out, Tensor logsumexp, Tensor philox_seed,"
    " Tensor philox_offset, float dropout_p, bool[4] grad_input_mask, bool is_causal=False, *,"
    " float? scale=None) -> (Tensor, Tensor, Tensor, Tensor)"
)(attention.efficient_backward)
