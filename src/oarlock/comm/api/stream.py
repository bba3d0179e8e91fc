"""These are the collectives with the signatures of `paddle.distributed.stream`.

A blocking call on a GPU is always ordered with the current stream, so `use_calc_stream=True` asks
for what happens anyway. As in Paddle, it cannot be combined with `sync_op=False`.
"""

from collections.abc import Sequence

from torch import Tensor

from oarlock.base.errors import UsageError
from oarlock.comm.api import collectives, point_to_point
from oarlock.comm.group import Group
from oarlock.comm.reduce_op import ReduceOp, ReduceOpLike
from oarlock.comm.task import CommTask


def _blocks(sync_op: bool, use_calc_stream: bool) -> bool:
    if use_calc_stream and not sync_op:
        raise UsageError("use_calc_stream=True needs sync_op=True.")
    return sync_op


def all_reduce(
    tensor: Tensor,
    op: ReduceOpLike = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Every member's `tensor` becomes the reduction of all."""
    return collectives.all_reduce(tensor, op, group, _blocks(sync_op, use_calc_stream))


def reduce(
    tensor: Tensor,
    dst: int = 0,
    op: ReduceOpLike = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """`tensor` on `dst` becomes the reduction of all."""
    return collectives.reduce(tensor, dst, op, group, _blocks(sync_op, use_calc_stream))


def broadcast(
    tensor: Tensor,
    src: int,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Every member's `tensor` takes the values that it has on `src`."""
    return collectives.broadcast(tensor, src, group, _blocks(sync_op, use_calc_stream))


def all_gather(
    tensor_or_tensor_list: Tensor | list[Tensor],
    tensor: Tensor,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Every member gets every member's `tensor`: in a list, or along dim 0 of one tensor."""
    sync = _blocks(sync_op, use_calc_stream)
    return collectives.all_gather(tensor_or_tensor_list, tensor, group, sync)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """`dst` gets every member's `tensor`."""
    return collectives.gather(tensor, gather_list, dst, group, _blocks(sync_op, use_calc_stream))


def scatter(
    tensor: Tensor,
    tensor_or_tensor_list: Tensor | Sequence[Tensor] | None = None,
    src: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Member i gets piece i of what `src` holds: a list, or one tensor split along dim 0."""
    sync = _blocks(sync_op, use_calc_stream)
    return collectives.scatter(tensor, tensor_or_tensor_list, src, group, sync)


def reduce_scatter(
    tensor: Tensor,
    tensor_or_tensor_list: Tensor | Sequence[Tensor],
    op: ReduceOpLike = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Member i gets the reduction of everyone's piece i: of a list, or of dim 0 of one tensor."""
    sync = _blocks(sync_op, use_calc_stream)
    return collectives.reduce_scatter(tensor, tensor_or_tensor_list, op, group, sync)


def alltoall(
    out_tensor_or_tensor_list: Tensor | list[Tensor],
    in_tensor_or_tensor_list: Tensor | Sequence[Tensor],
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Piece j on member i becomes piece i of member j. It takes two lists, or two tensors."""
    output, given = out_tensor_or_tensor_list, in_tensor_or_tensor_list
    sync = _blocks(sync_op, use_calc_stream)
    if isinstance(output, Tensor) and isinstance(given, Tensor):
        return collectives.alltoall_single(output, given, None, None, group, sync)
    if isinstance(output, list) and isinstance(given, list | tuple):
        return collectives.alltoall(output, given, group, sync)
    kinds = f"{type(output).__name__} and {type(given).__name__}"
    raise UsageError(f"alltoall takes two tensors or two lists, not {kinds}.")


def alltoall_single(
    out_tensor: Tensor,
    in_tensor: Tensor,
    out_split_sizes: Sequence[int] | None = None,
    in_split_sizes: Sequence[int] | None = None,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """This is the plain `alltoall_single`, except that the output's sizes also come first."""
    sync = _blocks(sync_op, use_calc_stream)
    return collectives.alltoall_single(
        out_tensor, in_tensor, in_split_sizes, out_split_sizes, group, sync
    )


def send(
    tensor: Tensor,
    dst: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Send `tensor` to the global rank `dst`."""
    return point_to_point.send(tensor, dst, group, _blocks(sync_op, use_calc_stream))


def recv(
    tensor: Tensor,
    src: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> CommTask | None:
    """Fill `tensor` with the next message from `src`."""
    return point_to_point.recv(tensor, src, group, _blocks(sync_op, use_calc_stream))
