"""This module describes what a slot holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol, runtime_checkable

import torch

from oarlock.base.dtypes import DTypeLike, dtype_name, to_torch_dtype
from oarlock.base.errors import ArgumentError, ArgumentTypeError

#: In a shape, this marks an axis whose size varies.
_FREE = -1


@runtime_checkable
class SlotLike(Protocol):
    """Anything with these fields describes a slot. A static program's data variable has them."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def lod_level(self) -> int: ...


@dataclass(frozen=True, init=False)
class Slot:
    """A slot is one field of a dataset's examples, described without static mode.

    A dense slot has the same `shape` in every example, and is float32 unless told otherwise. A
    sparse one (`lod_level=1`) has any number of values, and is int64 unless told otherwise.

    >>> Slot("prices", [13])
    Slot(name='prices', shape=(-1, 13), dtype=torch.float32, lod_level=0)
    >>> Slot("words", lod_level=1)
    Slot(name='words', shape=(-1, 1), dtype=torch.int64, lod_level=1)
    """

    name: str
    #: This is the shape of a batch. It may be given without its leading -1.
    shape: tuple[int, ...]
    dtype: torch.dtype
    lod_level: int

    def __init__(
        self,
        name: str,
        shape: Sequence[int | None] = (1,),
        dtype: DTypeLike | None = None,
        lod_level: int = 0,
    ) -> None:
        if not isinstance(name, str) or not name or name.startswith("@"):
            raise ArgumentError(f"A slot's name is some text without a leading @, not {name!r}.")
        if lod_level not in (0, 1):
            raise ArgumentError(
                f"Slot {name!r} has lod_level {lod_level!r}, but must have 0 (dense) or 1 (sparse)."
            )
        if dtype is None:
            dtype = torch.int64 if lod_level else torch.float32
        if (dtype := to_torch_dtype(dtype)) not in (torch.int64, torch.float32):
            raise ArgumentError(
                f"Slot {name!r} is {dtype_name(dtype)}. Slot files hold int64 or float32."
            )
        row = _row_shape(name, shape)
        if lod_level and math.prod(row) != 1:
            raise ArgumentError(
                f"Slot {name!r} is sparse, so its shape is [-1, 1], not {list(shape)}."
            )
        shape = (_FREE, 1) if lod_level else (_FREE, *row)
        vars(self).update(name=name, shape=shape, dtype=dtype, lod_level=lod_level)

    @property
    def is_sparse(self) -> bool:
        """Return whether the number of its values may differ from one example to the next."""
        return self.lod_level > 0


def _row_shape(name: str, shape: Sequence[int | None]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence):
        raise ArgumentTypeError(f"The shape of slot {name!r} is a list of sizes, not {shape!r}.")
    row = shape[1:] if shape and shape[0] in (None, _FREE) else shape
    sizes = tuple(int(size) if isinstance(size, Integral) else _FREE for size in row)
    if any(size < 1 for size in sizes):
        raise ArgumentError(
            f"Slot {name!r} has the shape {list(shape)}, but all axes after the batch's need a "
            "size. For a varying number of values, use lod_level=1."
        )
    return sizes


def slots_of(use_var: Sequence[SlotLike]) -> tuple[Slot, ...]:
    if not isinstance(use_var, Sequence):
        raise ArgumentTypeError(f"use_var is a list, not a {type(use_var).__name__}.")
    slots: dict[str, Slot] = {}
    for each in use_var:
        if not isinstance(each, SlotLike):
            raise ArgumentTypeError(f"use_var lists Slots or data Variables, not {each!r}.")
        if each.name in slots:
            raise ArgumentError(f"use_var lists {each.name!r} twice.")
        slots[each.name] = Slot(each.name, (_FREE, *each.shape[1:]), each.dtype, each.lod_level)
    return tuple(slots.values())
