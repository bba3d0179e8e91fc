"""Paddle's `io.save_vars` stores tensors one after another, without their names.

See docs/formats.md.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from oarlock.base import durable
from oarlock.base.errors import CheckpointError, DamagedCheckpointError
from oarlock.base.words import excerpt

_DTYPES = {
    0: torch.bool,
    1: torch.int16,
    2: torch.int32,
    3: torch.int64,
    4: torch.float16,
    5: torch.float32,
    6: torch.float64,
    20: torch.uint8,
    21: torch.int8,
    22: torch.bfloat16,
    23: torch.complex64,
    24: torch.complex128,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
#: These are protobuf's keys for the two fields of a tensor's description.
_DTYPE_KEY, _SIZE_KEY = 8, 16
_LONGEST_DESCRIPTION = 1024


def write(tensors: Sequence[Tensor], path: Path) -> None:
    with durable.replacing(path) as file:
        for each in tensors:
            numbers = [
                _DTYPE_KEY,
                _CODES[each.dtype],
                *(x for size in each.shape for x in (_SIZE_KEY, size)),
            ]
            description = bytes(byte for number in numbers for byte in _varint(number))
            file.write(struct.pack("<IQIi", 0, 0, 0, len(description)) + description)
            file.write(each.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)


def read(path: Path, count: int) -> list[Tensor]:
    tensors, size = [], path.stat().st_size
    with path.open("rb") as file:
        try:
            while file.tell() < size:
                tensors.append(_read_one(file, size))
        except (ValueError, KeyError, RuntimeError, TypeError) as error:
            raise DamagedCheckpointError(
                f"{path} is damaged, or is no tensor file of Paddle's: {excerpt(error)}"
            ) from None
    if len(tensors) != count:
        raise CheckpointError(f"{path} holds {len(tensors)} tensors, but {count} are wanted.")
    return tensors


def _read_one(file: IO[bytes], size: int) -> Tensor:
    def take(nbytes: int) -> bytes:
        if not 0 <= nbytes <= size - file.tell():
            raise ValueError("it ends too soon")
        return file.read(nbytes)

    version, levels = struct.unpack("<IQ", take(12))
    for _ in range(levels):
        take(*struct.unpack("<Q", take(8)))
    inner_version, length = struct.unpack("<Ii", take(8))
    numbers = list(_numbers_in(take(length))) if length <= _LONGEST_DESCRIPTION else []
    if version or inner_version or len(numbers) % 2 or numbers[:1] != [_DTYPE_KEY]:
        raise ValueError("its header is unknown")
    dtype, shape = _DTYPES[numbers[1]], numbers[3::2]
    data = torch.from_numpy(np.frombuffer(take(math.prod(shape) * dtype.itemsize), np.uint8).copy())
    return (data.view(dtype) if len(data) else data.to(dtype)).view(shape)


def _varint(number: int) -> list[int]:
    return [number] if number < 128 else [number % 128 + 128, *_varint(number // 128)]


def _numbers_in(data: bytes) -> Iterator[int]:
    number, unit = 0, 1
    for byte in data:
        number, unit = number + byte % 128 * unit, unit * 128
        if byte < 128:
            yield number
            number, unit = 0, 1
