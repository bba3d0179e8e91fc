"""These operators replace ATen's where those cannot be sharded, or waste memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

MEAN, SUM = 1, 2  # These are ATen's codes for a loss's reduction.


def channel_moments(input: Tensor) -> Tensor:
    """Return each channel's sum and sum of squares in float64, so that shards add up."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean, variance = torch.stack(torch.batch_norm_update_stats(wide, None, None, 0)).double()
    return torch.stack([mean, variance.addcmul_(mean, mean)]).mul_(input.numel() // input.shape[1])


def channel_statistics(moments: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    mean, square = moments / count
    return mean.to(dtype), square.addcmul_(mean, mean, value=-1).clamp_(min=0).to(dtype, copy=True)


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
) -> Tensor:
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0, eps)[0]


def channel_gradients(
    gradient: Tensor, input: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `normalize`'s weight and bias."""
    # A CPU's kernel reads the first pair, and a GPU's the second.
    saved = (mean, variance, mean, (variance + eps).rsqrt_())
    ones, wanted = torch.ones_like(mean), [False, True, True]
    return aten.native_batch_norm_backward(gradient, input, ones, *saved, False, eps, wanted)[1:]  # type: ignore[no-any-return]


def normalize_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    of_weight: Tensor | None,
    of_bias: Tensor | None,
    eps: float,
    count: int,
) -> Tensor:
    """Return the input's gradient. Given `channel_gradients`, it includes the statistics' part."""
    slope = (variance + eps).rsqrt_()
    slope = slope if weight is None else slope.mul_(weight)
    by_channel = slope.view(-1, *[1] * (input.dim() - 2))
    if of_weight is None or of_bias is None:
        return (gradient * by_channel).to(input.dtype)
    share = slope / -count
    correction = normalize(input, share * of_weight, share * of_bias, mean, variance, eps)
    return correction.addcmul_(gradient, by_channel)


def cross_entropy_backward(
    log_probabilities: Tensor,
    target: Tensor,
    gradient: Tensor,
    ignore_index: int,
    out: Tensor | None = None,
) -> Tensor:
    """This fuses the backward of `nll_loss` and of `log_softmax`, without a one-hot in between."""
    counted = target != ignore_index
    by_row = torch.where(counted, gradient, 0).unsqueeze(1)
    result = torch.exp(log_probabilities, out=out).mul_(by_row)
    return result.scatter_add_(1, (target * counted).long().unsqueeze(1), -by_row)


def total_weight(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """Return what `nll_loss` divides by. It does not depend on the scores, so it is known early."""
    counted = target != ignore_index
    return (counted if weight is None else weight[target * counted] * counted).sum().to(dtype)


def look_up(weight: Tensor, indices: Tensor, first_row: int, rows: int) -> Tensor:
    """This is `embedding` on part of a table of `rows`. Other ranks' rows come back as zeros."""
    if indices.is_cpu and indices.numel() and not 0 <= indices.min() <= indices.max() < rows:
        raise IndexError(f"An index is out of range for an embedding of {rows} rows.")
    own = indices - first_row
    foreign = (own < 0) | (own >= len(weight))
    return torch.embedding(weight, own.masked_fill_(foreign, 0)).masked_fill_(foreign[..., None], 0)


def add_rows(
    table: Tensor,
    rows: Tensor,
    indices: Tensor,
    padding_idx: int,
    first_row: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Add an embedding's gradient to `table`. With `first_row`, that is part of a larger table."""
    result = table.clone(memory_format=torch.contiguous_format) if out is None else out
    rows, indices = rows.reshape(indices.numel(), table.shape[1]), indices.reshape(-1)
    if padding_idx >= 0 or first_row is not None:
        own = indices - (first_row or 0)
        skipped = (indices == padding_idx) | (own < 0) | (own >= len(table))
        rows, indices = rows.masked_fill(skipped[:, None], 0), own.masked_fill_(skipped, 0)
    return result.index_add_(0, indices, rows)


def determinant(input: Tensor, is_contiguous: bool) -> Any:
    return aten._linalg_det.default(_ordered(input, is_contiguous))


def log_determinant(input: Tensor, is_contiguous: bool) -> Any:
    return aten._linalg_slogdet.default(_ordered(input, is_contiguous))


def _ordered(matrices: Tensor, by_rows: bool) -> Tensor:
    return matrices.contiguous() if by_rows else matrices.mT.contiguous().mT


def strided(
    base: Tensor,
    base_stride: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
) -> Tensor:
    """This is `as_strided` of a tensor that had `base_stride` when it was captured."""
    return _restrided(base, base_stride).as_strided(size, stride, offset).clone()


def strided_scatter(
    base: Tensor,
    source: Tensor,
    base_stride: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
) -> Tensor:
    result = _restrided(base, base_stride)
    result.as_strided(size, stride, offset).copy_(source)
    return result


def _restrided(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)
