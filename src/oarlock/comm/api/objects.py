"""These collectives send picklable objects. They always block."""

from collections.abc import Sequence
from typing import Any

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.comm import arguments
from oarlock.comm.group import Group
from oarlock.comm.pickles import all_gather_objects, buffer_of, pickled, size_of, unpickled
from oarlock.comm.world import transport_of


def all_gather_object(object_list: list[Any], obj: Any, group: Group | None = None) -> None:
    """Append every member's `obj` to `object_list`, in the order of the group.

    A list of one None for each member, as PyTorch scripts pass, is overwritten instead.
    """
    if (transport := transport_of(group)) is not None:
        _check_list("object_list", object_list)
        gathered = all_gather_objects(transport, obj)
        if len(object_list) == transport.size and all(each is None for each in object_list):
            object_list.clear()
        object_list.extend(gathered)


def gather_object(obj: Any, object_list: list[Any], dst: int, group: Group | None = None) -> None:
    """Set the `object_list` of `dst` to every member's `obj`. Other ranks ignore the list."""
    if (transport := transport_of(group)) is None:
        return
    root, data = arguments.position_of(transport, "dst", dst), pickled(obj, transport)
    is_root, size = transport.rank == root, size_of(data)
    transport.all_gather_single(sizes := size.new_empty(transport.size), size, sync=True)
    pieces = [buffer_of(transport, each) for each in sizes.tolist()] if is_root else []
    transport.gather(pieces, data, root, sync=True)
    if is_root:
        _check_list("object_gather_list", object_list)
        object_list[:] = [unpickled(x, transport, sender) for sender, x in enumerate(pieces)]


def broadcast_object_list(object_list: list[Any], src: int, group: Group | None = None) -> None:
    """Replace each element with a copy of that of `src`. The lists must be equally long."""
    if (transport := transport_of(group)) is None:
        return
    _check_list("object_list", object_list)
    root = arguments.position_of(transport, "src", src)
    data = pickled(object_list, transport) if transport.rank == root else buffer_of(transport, 0)
    size = size_of(data)
    transport.broadcast(size, root, sync=True)
    if transport.rank != root:
        data = buffer_of(transport, int(size))
    transport.broadcast(data, root, sync=True)
    received = unpickled(data, transport, root)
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
    """Set member i's `out_object_list` to one object, which is `in_object_list[i]` of `src`."""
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
        pieces = [pickled(each, transport) for each in in_object_list]
    size = size_of(buffer_of(transport, 0))
    transport.scatter(size, [size_of(piece) for piece in pieces], root, sync=True)
    data = buffer_of(transport, int(size))
    transport.scatter(data, pieces, root, sync=True)
    out_object_list[:] = [unpickled(data, transport, root)]


def _check_list(name: str, given: object) -> None:
    if not isinstance(given, list):
        raise ArgumentTypeError(f"{name} must be a list, not a {type(given).__name__}.")
