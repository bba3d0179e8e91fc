"""Collectives on picklable objects. They always block, and trust the other ranks."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.comm import arguments
from oarlock.comm.group import Group
from oarlock.comm.transport import Transport
from oarlock.comm.world import transport_of


def all_gather_object(object_list: list[Any], obj: Any, group: Group | None = None) -> None:
    """Appends every member's `obj` to `object_list`, in the order of the group."""
    if (transport := transport_of(group)) is not None:
        _check_list("object_list", object_list)
        object_list.extend(everyones(transport, obj))


def broadcast_object_list(object_list: list[Any], src: int, group: Group | None = None) -> None:
    """Replaces each element with a copy of `src`'s. The lists must be equally long."""
    if (transport := transport_of(group)) is None:
        return
    _check_list("object_list", object_list)
    root = arguments.position_of(transport, "src", src)
    data = _pickled(object_list, transport) if transport.rank == root else _buffer(transport, 0)
    size = _size(data)
    transport.broadcast(size, root, sync=True)
    if transport.rank != root:
        data = _buffer(transport, int(size))
    transport.broadcast(data, root, sync=True)
    received = _unpickled(data)
    if len(received) != len(object_list):
        raise ArgumentError(
            f"Rank {src} sent {len(received)} objects, but this rank's list has room for "
            f"{len(object_list)}. Pass [None] * {len(received)}."
        )
    object_list[:] = received


def scatter_object_list(
    out_object_list: list[Any],
    in_object_list: Sequence[Any] | None = None,
    src: int = 0,
    group: Group | None = None,
) -> None:
    """Leaves in member i's `out_object_list` one object: `in_object_list[i]` of `src`."""
    if (transport := transport_of(group)) is None:
        return
    _check_list("out_object_list", out_object_list)
    root, pieces = arguments.position_of(transport, "src", src), []
    if transport.rank == root:
        in_object_list = [] if in_object_list is None else in_object_list
        if len(in_object_list) != transport.size:
            raise ArgumentError(
                f"in_object_list on rank {src} must hold {transport.size} objects, one for each "
                f"rank of the group, but has {len(in_object_list)}."
            )
        pieces = [_pickled(each, transport) for each in in_object_list]
    size = _size(_buffer(transport, 0))
    transport.scatter(size, [_size(piece) for piece in pieces], root, sync=True)
    data = _buffer(transport, int(size))
    transport.scatter(data, pieces, root, sync=True)
    out_object_list[:] = [_unpickled(data)]


def everyones(transport: Transport, obj: Any) -> list[Any]:
    """Every member's `obj`."""
    data = _pickled(obj, transport)
    size = _size(data)
    sizes = size.new_empty(transport.size)
    transport.all_gather_single(sizes, size, sync=True)
    pieces = [_buffer(transport, each) for each in sizes.tolist()]
    transport.all_gather(pieces, data, sync=True)
    return [_unpickled(piece) for piece in pieces]


def _check_list(name: str, given: object) -> None:
    if not isinstance(given, list):
        raise ArgumentTypeError(f"{name} must be a list, not a {type(given).__name__}.")


def _pickled(obj: Any, transport: Transport) -> Tensor:
    try:
        data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArgumentTypeError(f"Only what pickle can hold can be sent: {error}") from error
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(transport.home)


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(data.cpu().numpy().data)


def _buffer(transport: Transport, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=transport.home)


def _size(data: Tensor) -> Tensor:
    return torch.tensor(len(data), device=data.device)
