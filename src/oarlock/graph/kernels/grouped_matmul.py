"""`grouped_mm`, which mixtures of experts call, in any dtype and with any strides.

PyTorch's shape function takes only bfloat16, and its kernels only rows that start at multiples of
16 bytes. A program knows no strides: what has been sharded or gathered comes back contiguous.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.graph._torch import lowered
from oarlock.graph.capture.decompositions import Record
from oarlock.graph.program import TensorType

_ALIGNMENT = 16


def grouped_mm(first: Tensor, second: Tensor, offsets: Tensor | None) -> Tensor:
    return F.grouped_mm(_aligned(first), _aligned(second), offs=offsets)


def _aligned(matrices: Tensor) -> Tensor:
    step = _ALIGNMENT // matrices.element_size()
    for rows in (matrices, matrices.mT):
        starts = rows.storage_offset(), *rows.stride()[:-1]
        is_by_rows = rows.stride(-1) == 1 and rows.stride(-2) >= max(rows.shape[-1], 1)
        if is_by_rows and not any(each % step for each in starts):
            return matrices
    width = matrices.shape[-1]
    padded = matrices.new_empty(*matrices.shape[:-1], width + -width % step)
    return padded[..., :width].copy_(matrices)


def _recorded(
    record: Record, self: Tensor, mat2: Tensor, offs: Tensor | None, bias: Any, out_dtype: Any
) -> Any:
    is_batched = self.dim() == mat2.dim() == 3
    if bias is not None or out_dtype not in (None, self.dtype) or is_batched != (offs is None):
        return NotImplemented  # for ATen to refuse
    # A matrix beside a stack of them is split into groups of its rows or columns. Two matrices are
    # split where they are summed over, which gives a stack.
    groups = [(self if offs is None else offs).shape[0]] * (self.dim() == mat2.dim())
    type = TensorType(lowered((*groups, self.shape[-2], mat2.shape[-1])), self.dtype)
    return record(grouped_mm, type, self.device, first=self, second=mat2, offsets=offs)


DECOMPOSITIONS = {torch.ops.aten._grouped_mm.default: _recorded}
