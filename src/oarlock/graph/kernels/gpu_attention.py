"""These wrappers give a GPU's memory-efficient attention the strides that its kernels assume.

PyTorch arranges them before the call, but a program knows no strides: a mask or an output that has
been sharded, gathered or sent between stages comes back contiguous.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FORWARD = torch.ops.aten._scaled_dot_product_efficient_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
_ALIGNMENT = 8


def aligned(mask: Tensor | None) -> Tensor | None:
    """Return the same values, with each row starting at a multiple of eight elements.

    >>> aligned(torch.ones(2, 1, 3, 5)).stride()
    (24, 24, 8, 1)
    """
    if mask is None:
        return None
    starts = mask.storage_offset(), *mask.stride()[:-1]
    if mask.stride(-1) == 1 and not any(each % _ALIGNMENT for each in starts):
        return mask
    keys = mask.shape[-1]
    return F.pad(mask, (0, -keys % _ALIGNMENT)).contiguous()[..., :keys]


def heads_inside(output: Tensor) -> Tensor:
    """Return the same values, laid out in memory as `[batch, steps, heads, width]`.

    >>> heads_inside(torch.ones(2, 3, 5, 4)).stride()
    (60, 4, 12, 1)
    """
    return output.transpose(1, 2).contiguous().transpose(1, 2)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any, **named: Any
) -> Any:
    return _FORWARD(query, key, value, aligned(mask), *rest, **named)


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output: Tensor,
    *rest: Any,
    **named: Any,
) -> Any:
    """The kernel checks the mask's strides, but would misread the output in silence."""
    tensors = gradient, query, key, value, aligned(mask), heads_inside(output)
    return _BACKWARD(*tensors, *rest, **named)


RESTRIDING = {_FORWARD: _forward, _BACKWARD: _backward}
