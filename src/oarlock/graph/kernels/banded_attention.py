"""This attention takes its mask as formulas, and works that out for a band of queries at a time.

Packed documents and sliding windows compare one vector by query with another by key. So the mask
need never exist whole, and on a CPU the keys that a band cannot see are not multiplied.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.graph.kernels import attention
from oarlock.graph.program import TensorType
from oarlock.graph.sizes import symbolic

#: A GPU's kernel pads the sums of a band to a multiple of the first.
_MULTIPLE, _FEWEST_QUERIES, _MOST_QUERIES = 32, 256, 2048


class Vector(NamedTuple):
    """In a formula, this stands for one of the call's `vectors`."""

    position: int


class MaskFormula(NamedTuple):
    """A formula is a call of a pointwise operator of ATen's, on vectors and other formulas."""

    operator: str
    arguments: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return f"{self.operator}({', '.join(repr(each) for _, each in self.arguments)})"


def banded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    vectors: Sequence[Tensor],
    masks: Sequence[MaskFormula | Vector],
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the logarithms of the softmax's sums.

    `masks` is one mask to add to the scores, or any number that must all be true.
    """
    batch, heads, queries, _ = query.shape
    output, sums = value.new_empty(batch, queries, heads, value.shape[3]).transpose(1, 2), []
    for rows, keys, mask in _bands(query, key, vectors, masks, is_causal):
        operands = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        if query.is_cpu:
            results = attention.on_cpu(*operands, attn_mask=mask, scale=scale)
        else:
            results = attention.efficient(*operands, mask, True, scale=scale)
        output[:, :, rows] = results[0]
        sums.append(results[1])
    return output, torch.cat(sums, 2)


def banded_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    vectors: Sequence[Tensor],
    masks: Sequence[MaskFormula | Vector],
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(key.dtype, torch.float32)
    of_query = torch.empty_like(query)
    of_key, of_value = (torch.zeros_like(each, dtype=wide) for each in (key, value))
    for rows, keys, mask in _bands(query, key, vectors, masks, is_causal):
        operands = grad_out[:, :, rows], query[:, :, rows], key[:, :, keys], value[:, :, keys]
        saved = out[:, :, rows], logsumexp[:, :, rows]
        if query.is_cpu:
            terms = attention.on_cpu_backward(
                *operands, *saved, 0.0, False, attn_mask=mask, scale=scale
            )
        else:
            no_draw, wanted = [torch.zeros((), dtype=torch.int64)] * 2, [True, True, True, False]
            terms = attention.efficient_backward(
                *operands, mask, *saved, *no_draw, 0.0, wanted, scale=scale
            )
        of_query[:, :, rows] = terms[0]
        of_key[:, :, keys].add_(terms[1])
        of_value[:, :, keys].add_(terms[2])
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def workspace(query: TensorType, key: TensorType, is_backward: bool) -> int:
    """Count a band's mask, as truth values and as numbers, and the terms of two gradients."""
    scores = query.shape[0] * queries_at_a_time(*query.shape[1:]) * key.shape[2]
    # Narrow keys are widened, as are their terms and their sums.
    terms = 2 * key.nbytes if key.dtype.itemsize > 2 else 3 * 2 * key.numel * 4
    return scores * (2 + query.dtype.itemsize) + terms * is_backward


@symbolic
def queries_at_a_time(heads: int, queries: int, width: int) -> int:
    """Return the size of a band, whose mask is then about as large as the queries."""
    size = min(max(heads * width, _FEWEST_QUERIES), _MOST_QUERIES, queries)
    return size + -size % _MULTIPLE


def _bands(
    query: Tensor,
    key: Tensor,
    vectors: Sequence[Tensor],
    masks: Sequence[MaskFormula | Vector],
    is_causal: bool,
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield some queries, the keys that they may see, and the mask to add to their scores."""
    size, hidden = queries_at_a_time(*query.shape[1:]), query.new_full((), -torch.inf)
    for start in range(0, query.shape[2], size):
        rows = slice(start, start + size)
        keys = slice(0, rows.stop if is_causal else None)
        parts = [_part(each, rows, keys) for each in vectors]
        terms = [_evaluated(each, parts) for each in masks]
        if is_causal:
            positions = torch.arange(key.shape[2], device=key.device)
            terms.append(positions[keys] <= positions[rows, None])
        mask = functools.reduce(torch.logical_and, terms)
        if mask.is_cpu and mask.shape[3] > 1:  # A GPU would have to be awaited.
            keys = _seen_keys(mask)
            mask = mask[..., keys]
        yield rows, keys, mask if mask.is_floating_point() else torch.where(mask, 0, hidden)


def _part(vector: Tensor, rows: slice, keys: slice) -> Tensor:
    if not vector.dim():
        return vector
    vector = vector[:, :, rows] if vector.shape[2] > 1 else vector
    return vector[..., keys] if vector.shape[3] > 1 else vector


def _evaluated(term: Any, vectors: Sequence[Tensor]) -> Any:
    if isinstance(term, Vector):
        return vectors[term.position]
    if not isinstance(term, MaskFormula):
        return term
    operator: Any = functools.reduce(getattr, term.operator.split("."), torch.ops)
    return operator(**{name: _evaluated(each, vectors) for name, each in term.arguments})


def _seen_keys(mask: Tensor) -> slice:
    """The range is widened to even ends, because oneDNN compiles a kernel for each size."""
    shown = mask != -torch.inf if mask.is_floating_point() else mask
    seen = shown.view(torch.uint8).amax((0, 1, 2))
    first, last = int(seen.argmax()), len(seen) - 1 - int(seen.flip(0).argmax())
    return slice(first - first % _MULTIPLE, min(last - last % _MULTIPLE + _MULTIPLE, len(seen)))
