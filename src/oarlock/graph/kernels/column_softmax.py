"""These are the two halves of a softmax down a matrix's columns, which may go on in other matrices.

On a CPU the C core does each half in one sweep, where PyTorch's operators would take five.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from oarlock._native import softmax as native
from oarlock.graph._torch import parallel_function

#: `exp2` is four times as fast as `exp` on AMD's processors, and no slower on others.
_LOG2_E = math.log2(math.e)


def sums(scores: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return each column's largest score, and its sum of exponentials relative to that.

    The largest is finite even in a column of minus infinities, so that sums can be combined.
    """
    if _is_native(scores, dtype):
        largest, totals = scores.new_empty(2, scores.shape[1], dtype=dtype)
        _run(native.sums, scores, largest, totals)
        return largest, totals
    largest = scores.amax(0).to(dtype).clamp_(min=torch.finfo(dtype).min)
    return largest, _exp_(scores - largest).sum(0)


def normalized(scores: Tensor, largest: Tensor, factors: Tensor) -> Tensor:
    """Return `exp(scores - largest) * factors`, in the dtype of the last two."""
    return _exp_(scores - largest).mul_(factors)


def normalize(scores: Tensor, largest: Tensor, factors: Tensor, out: Tensor) -> None:
    """Write what `normalized` returns into `out`, which may be the scores themselves."""
    if _is_native(scores, largest.dtype) and out.is_set_to(scores):
        _run(native.normalize, scores, largest.contiguous(), factors.contiguous())
    else:
        torch.mul(_exp_(scores - largest), factors, out=out)


def _exp_(exponents: Tensor) -> Tensor:
    return exponents.mul_(_LOG2_E).exp2_() if exponents.is_cpu else exponents.exp_()


def _is_native(scores: Tensor, dtype: torch.dtype) -> bool:
    has_memory = type(scores) is Tensor and scores.is_cpu and scores.is_contiguous()
    return has_memory and dtype is torch.float32 and scores.dtype in (dtype, torch.bfloat16)


def _run(function: Callable[..., None], scores: Tensor, *by_column: Tensor) -> None:
    matrix = scores.data_ptr(), *scores.shape, scores.dtype is torch.bfloat16
    threads = getattr(parallel_function(), "value", 0), torch.get_num_threads()
    function(*matrix, *(each.data_ptr() for each in by_column), *threads)
