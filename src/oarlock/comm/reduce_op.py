"""This module defines the reductions, and the dtypes to which each applies."""

from enum import IntEnum
from typing import TypeAlias

import torch
import torch.distributed as c10d

from oarlock.base.dtypes import dtype_name
from oarlock.base.errors import ArgumentError


class ReduceOp(IntEnum):
    """An op says how values are combined. On bools, SUM and MAX mean any; PROD and MIN mean all."""

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4


ReduceOpLike: TypeAlias = ReduceOp | int | str | c10d.ReduceOp | c10d.ReduceOp.RedOpType

TORCH_OPS = {
    ReduceOp.SUM: c10d.ReduceOp.SUM,
    ReduceOp.MAX: c10d.ReduceOp.MAX,
    ReduceOp.MIN: c10d.ReduceOp.MIN,
    ReduceOp.PROD: c10d.ReduceOp.PRODUCT,
    ReduceOp.AVG: c10d.ReduceOp.AVG,
}
_BY_NAME = {op.name: op for op in ReduceOp} | {"PRODUCT": ReduceOp.PROD, "MEAN": ReduceOp.AVG}
_BY_NUMBER = {op.value: op for op in ReduceOp}
# PyTorch numbers its ops differently, so they must never be looked up as plain ints.
_BY_TORCH_NUMBER = {theirs.value: ours for ours, theirs in TORCH_OPS.items()}
_TORCH_TYPES = (c10d.ReduceOp, c10d.ReduceOp.RedOpType)

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_COMPLEX_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}

# This maps each valid reduction to the real-valued one that a transport runs on the same bytes.
REDUCTIONS: dict[tuple[torch.dtype, ReduceOp], tuple[torch.dtype, ReduceOp]] = {
    **{(dtype, op): (dtype, op) for dtype in _FLOATS for op in ReduceOp},
    **{(dtype, op): (dtype, op) for dtype in _INTEGERS for op in ReduceOp if op != ReduceOp.AVG},
    **{(torch.bool, op): (torch.uint8, ReduceOp.MAX) for op in (ReduceOp.SUM, ReduceOp.MAX)},
    **{(torch.bool, op): (torch.uint8, ReduceOp.MIN) for op in (ReduceOp.PROD, ReduceOp.MIN)},
    **{
        (dtype, op): (part, op)
        for dtype, part in _COMPLEX_PARTS.items()
        for op in (ReduceOp.SUM, ReduceOp.AVG)
    },
}


def checked_op(op: ReduceOpLike, dtype: torch.dtype) -> ReduceOp:
    """Convert `op` to a `ReduceOp`, and check that it applies to `dtype`."""
    if type(op) is not ReduceOp:
        op = parse_op(op)
    if (dtype, op) not in REDUCTIONS:
        others = ", ".join(other.name for other in ReduceOp if (dtype, other) in REDUCTIONS)
        raise ArgumentError(
            f"{op.name} is not defined for {dtype_name(dtype)} tensors. "
            f"Convert them to a type such as float32{f', or use {others}' if others else ''}."
        )
    return op


def parse_op(op: ReduceOpLike) -> ReduceOp:
    found = None
    if type(op) in _TORCH_TYPES:
        op = getattr(op, "op", op)
        found = _BY_TORCH_NUMBER.get(op.value)  # type: ignore[union-attr]
    elif isinstance(op, str):
        found = _BY_NAME.get(op.upper())
    elif type(op) is int:
        found = _BY_NUMBER.get(op)
    if found is None:
        raise ArgumentError(f"Unknown reduce op {op!r}. Use ReduceOp.SUM, MAX, MIN, PROD or AVG.")
    return found
