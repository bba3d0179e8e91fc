"""Objects as tensors of bytes, on any transport."""

import pickle
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentTypeError
from oarlock.comm.transport import Transport


def everyones(transport: Transport, obj: Any) -> list[Any]:
    """Every member's `obj`."""
    data = pickled(obj, transport)
    size = size_of(data)
    sizes = size.new_empty(transport.size)
    transport.all_gather_single(sizes, size, sync=True)
    pieces = [buffer_of(transport, each) for each in sizes.tolist()]
    transport.all_gather(pieces, data, sync=True)
    return [unpickled(piece) for piece in pieces]


def pickled(obj: Any, transport: Transport) -> Tensor:
    try:
        data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArgumentTypeError(f"Only what pickle can hold can be sent: {error}") from error
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(transport.home)


def unpickled(data: Tensor) -> Any:
    return pickle.loads(data.cpu().numpy().data)


def buffer_of(transport: Transport, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=transport.home)


def size_of(data: Tensor) -> Tensor:
    return torch.tensor(len(data), device=data.device)
