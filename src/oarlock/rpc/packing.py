"""Objects as a pickle and the buffers beside it, which are the tensors' own memory."""

import io
import pickle
import types
from typing import Any

import cloudpickle
import torch
from torch import Tensor

Parts = list[Any]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is not Tensor and type(obj) is not torch.nn.Parameter:
            return (
                super().reducer_override(obj)
                if isinstance(obj, type | types.FunctionType)
                else NotImplemented
            )
        if obj.layout is not torch.strided or obj.is_meta or obj.is_quantized or vars(obj):
            return NotImplemented
        flat = obj.detach().resolve_conj().resolve_neg().cpu().contiguous()
        data: Any = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        kind = obj.dtype, tuple(obj.shape), str(obj.device), obj.requires_grad
        return _tensor, (pickle.PickleBuffer(data), *kind, type(obj) is not Tensor)


def _tensor(
    data: Any,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    device: str,
    trains: bool,
    is_weight: bool,
) -> Tensor:
    flat = torch.from_numpy(data.obj if isinstance(data, memoryview) else data)
    tensor = (flat.view(dtype) if len(flat) else flat.to(dtype)).view(shape).to(device)
    return torch.nn.Parameter(tensor, trains) if is_weight else tensor.requires_grad_(trains)


def packed(obj: object) -> Parts:
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(obj)
    return [stream.getbuffer(), *(each.raw() for each in buffers)]


def unpacked(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
