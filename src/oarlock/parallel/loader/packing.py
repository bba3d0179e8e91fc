"""Samples and batches are turned into bytes, to be sent or to be compared between ranks."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
import torch
import xxhash
from torch import Tensor

from oarlock.parallel.trees import children, is_flat
from oarlock.parallel.weighting.provenance import LocalBatchTensor

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError)
_DEEPEST = 16


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return _reduced(obj) if _is_dense(obj) else NotImplemented


class _ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        return _reduced(obj) if _is_dense(obj) else super().reducer_override(obj)


def packed(obj: Any) -> bytes:
    """Return bytes from which `pickle.loads` makes an equal object of the same class."""
    _SamplePickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(obj)
    return file.getvalue()


def packed_anyhow(obj: Any) -> bytes:
    """Pack an object even if its class cannot be imported. Such a class arrives as a copy."""
    try:
        return packed(obj)
    except UNPICKLABLE:
        _ByValuePickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(obj)
        return file.getvalue()


def digest(obj: Any) -> str:
    """Return a hash that is the same for equal values, in any process."""
    _feed(hasher := xxhash.xxh3_64(), obj, 0)
    return hasher.hexdigest()


def _feed(hasher: xxhash.xxh3_64, obj: Any, depth: int) -> None:
    if obj is None or isinstance(obj, int | float | str | bytes | np.generic) or is_flat(obj):
        hasher.update(ascii(obj).encode())
    elif _is_dense(obj):
        hasher.update(f"{obj.dtype}{[*obj.shape]}".encode())
        hasher.update(_bytes_of(obj).data)
    elif isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
        hasher.update(f"{obj.dtype}{obj.shape}".encode())
        hasher.update(obj.tobytes())
    elif isinstance(obj, Tensor) and obj.is_sparse:
        _feed(hasher, [(whole := obj.coalesce()).indices(), whole.values()], depth)
    elif isinstance(obj, set | frozenset):  # A set's order differs between processes.
        _feed(hasher, sorted(map(digest, obj)), depth)
    elif depth < _DEEPEST and (inner := children(obj)) is not None:
        hasher.update(ascii([*inner]).encode())
        for each in inner.values():
            _feed(hasher, each, depth + 1)
    else:
        try:
            hasher.update(packed(obj))
        except UNPICKLABLE:
            hasher.update(type(obj).__qualname__.encode())
            if depth < _DEEPEST:
                _feed(hasher, getattr(obj, "__dict__", None), depth + _DEEPEST // 2)


def _is_dense(obj: Any) -> bool:
    return (
        type(obj) in (Tensor, LocalBatchTensor)
        and obj.layout is torch.strided
        and not (obj.is_nested or obj.is_quantized or obj.is_meta)
    )


def _bytes_of(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()


def _reduced(tensor: Tensor) -> tuple[Any, ...]:
    """PyTorch would send all of the storage, which for a sample is often the whole dataset's."""
    data = bytearray(_bytes_of(tensor).data)
    return _rebuilt, (data, tensor.dtype, [*tensor.shape], tensor.is_cpu)


def _rebuilt(data: bytearray, dtype: torch.dtype, shape: list[int], is_cpu: bool) -> Tensor:
    flat = (
        torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    )
    tensor = flat.view(shape)
    return tensor.clone() if is_cpu else tensor.to(torch.accelerator.current_accelerator())
