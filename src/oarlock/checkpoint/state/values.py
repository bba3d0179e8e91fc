"""Plain values are stored as JSON. Any other type becomes an object whose one key names it."""

import base64
import math
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from oarlock.base import limited
from oarlock.base.dtypes import dtype_name, to_torch_dtype
from oarlock.base.errors import ArgumentError, ArgumentTypeError, DamagedCheckpointError
from oarlock.base.words import excerpt

# A level takes up to three of the manifest's, whose reader has a limit.
_MOST_DEPTH = (limited.MOST_DEPTH - 10) // 3


def encode(value: Any, key: str, depth: int = 0) -> Any:
    def each(items: Any) -> list[Any]:
        return [encode(item, key, depth + 1) for item in items]

    if depth > _MOST_DEPTH:
        raise ArgumentError(f"{key} is nested deeper than {_MOST_DEPTH} levels.")

    match value:
        case np.generic() if value.dtype.kind in "biufc" and value.itemsize <= 8:
            return {"numpy": [value.dtype.name, encode(value.item(), key)]}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case set() | frozenset():
            kind = "set" if isinstance(value, set) else "frozenset"
            return {kind: sorted(each(value), key=str)}  # hashes, and so orders, differ by rank
        case Mapping():
            kind = "counter" if isinstance(value, Counter) else "dict"
            return {kind: [each(item) for item in value.items()]}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case complex():
            return {"complex": each([value.real, value.imag])}
        case PurePath():
            return {"path": str(value)}
        case torch.dtype():
            return {"dtype": dtype_name(value)}
        case torch.device():
            return {"device": str(value)}
    raise ArgumentTypeError(
        f"{key} holds a {type(value).__name__}, and loading one would mean running code. Use "
        "tensors, numbers, text, lists and dicts, or an object with state_dict and load_state_dict."
    )


def _numpy_number(pair: list[Any]) -> Any:
    if (dtype := np.dtype(pair[0])).kind not in "biufc":
        raise ValueError(dtype)
    return dtype.type(pair[1])


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "numpy": _numpy_number,
    "float": float,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "counter": lambda items: Counter(dict(items)),
    "bytes": base64.b64decode,
    "complex": lambda pair: complex(*pair),
    "path": Path,
    "dtype": to_torch_dtype,
    "device": torch.device,
}


def decode(data: Any) -> Any:
    try:
        return _decoded(data)
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError):
        raise DamagedCheckpointError(
            f"The manifest has {excerpt(reprlib.repr(data))}, which stands for no value."
        ) from None


def _decoded(data: Any) -> Any:
    if isinstance(data, list):
        return [_decoded(each) for each in data]
    if isinstance(data, dict):
        ((kind, content),) = data.items()
        return _DECODERS[kind](_decoded(content))
    return data
