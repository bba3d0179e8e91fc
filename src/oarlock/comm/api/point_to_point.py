"""These functions send messages between two ranks. Messages arrive in the order sent."""

from collections.abc import Callable, Sequence

from torch import Tensor

from oarlock.base.errors import ArgumentError, UsageError
from oarlock.comm import arguments
from oarlock.comm.group import Group
from oarlock.comm.staging import overwritten, plain
from oarlock.comm.task import CommTask
from oarlock.comm.transport import Transfer, Transport
from oarlock.comm.world import default_group, transport_of


def send(
    tensor: Tensor, dst: int = 0, group: Group | None = None, sync_op: bool = True
) -> CommTask | None:
    """Send `tensor` to the global rank `dst`. The call may block until `dst` receives."""
    if (transport := transport_of(group)) is None:
        return None
    return transport.send(plain(tensor), arguments.position_of(transport, "dst", dst), 0, sync_op)


def recv(
    tensor: Tensor, src: int = 0, group: Group | None = None, sync_op: bool = True
) -> CommTask | None:
    """Fill `tensor` with the next message from `src`, which must have its dtype and shape."""
    if (transport := transport_of(group)) is None:
        return None
    peer = arguments.position_of(transport, "src", src)
    return transport.recv(overwritten(tensor), peer, 0, sync_op)


def isend(tensor: Tensor, dst: int, group: Group | None = None) -> CommTask | None:
    """Start a `send`, and return its task without waiting."""
    return send(tensor, dst, group, sync_op=False)


def irecv(tensor: Tensor, src: int | None = None, group: Group | None = None) -> CommTask | None:
    """Start a `recv`, and return its task without waiting.

    `src` is required, despite its default.
    """
    if src is None:
        raise ArgumentError("irecv needs src, the rank to receive from.")
    return recv(tensor, src, group, sync_op=False)


class P2POp:
    """A `P2POp` describes one `isend` or `irecv` for `batch_isend_irecv` to start."""

    def __init__(
        self,
        op: Callable[..., CommTask | None],
        tensor: Tensor,
        peer: int,
        group: Group | None = None,
    ) -> None:
        if op not in (isend, irecv):
            raise UsageError(f"op must be oarlock.distributed.isend or irecv, not {op!r}.")
        self.op = op
        self.tensor = tensor
        self.peer = peer
        self.group = default_group() if group is None else group


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[CommTask]:
    """Start all the transfers, which cannot block each other, and return a task for each.

    A transfer in a group that this rank is not in is skipped, and has no task.
    """
    listed = isinstance(p2p_op_list, list | tuple)
    if not listed or not all(isinstance(each, P2POp) for each in p2p_op_list):
        raise UsageError(f"batch_isend_irecv takes a list of P2POp, not {p2p_op_list!r}.")
    batches: dict[Transport, dict[int, Transfer]] = {}
    for index, each in enumerate(p2p_op_list):
        if (transport := transport_of(each.group)) is not None:
            peer = arguments.position_of(transport, "peer", each.peer)
            is_send = each.op is isend
            transfer = Transfer(is_send, (plain if is_send else overwritten)(each.tensor), peer)
            batches.setdefault(transport, {})[index] = transfer
    tasks: dict[int, CommTask] = {}
    for transport, batch in batches.items():
        tasks.update(zip(batch, transport.start_transfers(list(batch.values())), strict=True))
    return [tasks[index] for index in sorted(tasks)]
