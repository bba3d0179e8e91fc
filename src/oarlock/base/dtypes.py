"""These functions convert between PyTorch's, NumPy's and Paddle's spellings of a dtype."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from oarlock.base.errors import ArgumentTypeError

DTypeLike: TypeAlias = torch.dtype | npt.DTypeLike

HALVES = (torch.float16, torch.bfloat16)
_DEFAULT_CANDIDATES = (*HALVES, torch.float32, torch.float64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_torch_dtype(dtype: DTypeLike) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    if not isinstance(found := getattr(torch, name, None), torch.dtype):
        raise ArgumentTypeError(f"{dtype!r} is not an element type. Try 'float32' or 'int64'.")
    return found


def get_default_dtype() -> str:
    """Return the name of the dtype of new floating-point tensors and parameters.

    >>> get_default_dtype()
    'float32'
    """
    return dtype_name(torch.get_default_dtype())


def set_default_dtype(d: DTypeLike) -> None:
    """Set PyTorch's default floating-point dtype, given as a name or a NumPy or torch dtype."""
    if (dtype := to_torch_dtype(d)) not in _DEFAULT_CANDIDATES:
        names = ", ".join(map(dtype_name, _DEFAULT_CANDIDATES))
        raise ArgumentTypeError(f"The default dtype is one of {names}; not {dtype_name(dtype)}.")
    torch.set_default_dtype(dtype)
