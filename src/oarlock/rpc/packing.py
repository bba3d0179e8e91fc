"""An object is sent as a pickle and a list of buffers, which are its tensors' own memory."""

import io
import pickle
import types
import weakref
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

Parts = list[Any]
#: This tells, for each class that has been sent by value, whether it was defined here.
_IS_OWN = weakref.WeakKeyDictionary[type, bool]()


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is not Tensor and type(obj) is not torch.nn.Parameter:
            if isinstance(obj, type):
                return _sparing_our_own(obj, super().reducer_override(obj))
            is_function = isinstance(obj, types.FunctionType)
            return super().reducer_override(obj) if is_function else NotImplemented
        if obj.layout is not torch.strided or obj.is_meta or obj.is_quantized or vars(obj):
            return NotImplemented
        flat = obj.detach().resolve_conj().resolve_neg().cpu().contiguous()
        data: Any = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        kind = obj.dtype, tuple(obj.shape), str(obj.device), obj.requires_grad
        return _tensor, (pickle.PickleBuffer(data), *kind, type(obj) is not Tensor)


def _sparing_our_own(kind: type, reduced: Any) -> Any:
    """When a class returns to where it was defined, cloudpickle must not overwrite it."""
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    _IS_OWN.setdefault(kind, True)
    make, args, state, *items, set_state = reduced
    return make, args, (set_state, state), *items, _set_class_state


def _set_class_state(kind: type, how: tuple[Any, Any]) -> None:
    if not _IS_OWN.setdefault(kind, False):
        how[0](kind, how[1])


def _tensor(
    data: Any,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    device: str,
    trains: bool,
    is_weight: bool,
) -> Tensor:
    data = data.obj if isinstance(data, memoryview) else data
    flat = torch.from_numpy(
        np.frombuffer(bytearray(data), np.uint8) if isinstance(data, bytes) else data
    )
    tensor = (flat.view(dtype) if len(flat) else flat.to(dtype)).view(shape).to(device)
    return torch.nn.Parameter(tensor, trains) if is_weight else tensor.requires_grad_(trains)


def packed(obj: object) -> Parts:
    buffers: list[pickle.PickleBuffer] = []
    _TensorPickler(stream := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(obj)
    return [stream.getbuffer(), *(each.raw() for each in buffers)]


def unpacked(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
