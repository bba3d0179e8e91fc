"""PyTorch casts a value that is too large to an infinity, or wraps it around. A load must not."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock.base.dtypes import dtype_name
from oarlock.base.errors import CheckpointError
from oarlock.base.words import excerpt


def may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether a cast between these dtypes can overflow.

    >>> may_overflow(torch.bfloat16, torch.float16), may_overflow(torch.int64, torch.float32)
    (True, False)
    """
    if source == target:
        return False
    (lowest, highest), (low, high) = _bounds(source), _bounds(target)
    return lowest < low or highest > high


def check_cast(name: str, values: Tensor, dtype: torch.dtype) -> None:
    """Raise if a value would overflow in the cast. Rounding is allowed, and so is an infinity."""
    if not may_overflow(values.dtype, dtype):
        return
    low, high = _bounds(dtype)
    for value in _extremes(values, only_finite=_is_inexact(dtype)):
        if not low < value < high:
            raise CheckpointError(
                f"{excerpt(name)} holds {value}, which overflows {dtype_name(dtype)}. Use a wider "
                f"dtype, such as its own {dtype_name(values.dtype)}."
            )


def check_casts(given: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Check each tensor of one `state_dict` that is about to be copied into another's."""
    for name, values in given.items():
        if isinstance(values, Tensor) and isinstance(target := own.get(name), Tensor):
            check_cast(name, values, target.dtype)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _bounds(dtype: torch.dtype) -> tuple[float, float]:
    """Return the nearest values on either side that overflow."""
    if dtype is torch.bool:
        return -1, 2
    if not _is_inexact(dtype):
        return torch.iinfo(dtype).min - 1, torch.iinfo(dtype).max + 1
    info = torch.finfo(dtype)
    half_a_step = math.ldexp(info.eps, math.frexp(info.max)[1] - 2)
    return -info.max - half_a_step, info.max + half_a_step


def _extremes(values: Tensor, only_finite: bool) -> list[float]:
    if not values.numel() or values.is_meta:
        return []
    values = values.detach()
    if not _is_inexact(values.dtype):
        array = values.cpu().numpy()  # PyTorch cannot compare the wider unsigned types
        return [array.min().item(), array.max().item()]
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    elif values.itemsize == 1:
        values = values.float()
    extremes = [each.item() for each in values.aminmax()]
    if only_finite and not all(map(math.isfinite, extremes)):
        return [each.item() for each in values.nan_to_num(0, 0, 0).aminmax()]
    return extremes
