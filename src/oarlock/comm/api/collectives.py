"""These are the collectives on tensors.

Results are written into the tensors and lists passed in. `src` and `dst` are ranks in the whole
job, and lists follow the order of the group. With `sync_op=False` a call returns at once, and its
outputs are valid after the task's `wait()`. A rank outside the group gets a warning and None.

Each hands its checks to `Transport.call` as a function, which a transport may skip when it has seen
the same call pass them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.comm import arguments
from oarlock.comm.group import Group
from oarlock.comm.reduce_op import ReduceOp, ReduceOpLike, checked_op
from oarlock.comm.sparse import all_reduce_sparse
from oarlock.comm.staging import overwritten, plain
from oarlock.comm.task import DONE, CommTask
from oarlock.comm.transport import Transport
from oarlock.comm.world import is_initialized, transport_of


def all_reduce(
    tensor: Tensor,
    op: ReduceOpLike = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """Every member's `tensor` becomes the reduction of all. It may be a sparse COO tensor."""
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_all_reduce, sync_op, tensor, tensor, op)


def _all_reduce(
    transport: Transport, sync_op: bool, tensor: Tensor, _: Tensor, op: ReduceOpLike
) -> CommTask:
    if isinstance(tensor, Tensor) and tensor.is_sparse:
        all_reduce_sparse(transport, tensor, checked_op(op, tensor.dtype))
        return DONE if sync_op else CommTask()
    return transport.all_reduce(overwritten(tensor), checked_op(op, tensor.dtype), sync_op)


def reduce(
    tensor: Tensor,
    dst: int,
    op: ReduceOpLike = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """`tensor` on `dst` becomes the reduction of all. The other members' stay as they are."""
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_reduce, sync_op, tensor, tensor, dst, op)


def _reduce(
    transport: Transport, sync_op: bool, tensor: Tensor, _: Tensor, dst: int, op: ReduceOpLike
) -> CommTask:
    root = arguments.position_of(transport, "dst", dst)
    tensor = overwritten(tensor) if transport.rank == root else plain(tensor)
    return transport.reduce(tensor, root, checked_op(op, tensor.dtype), sync_op)


def broadcast(
    tensor: Tensor, src: int, group: Group | None = None, sync_op: bool = True
) -> CommTask | None:
    """Every member's `tensor` takes the values that it has on `src`."""
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_broadcast, sync_op, tensor, tensor, src)


def _broadcast(
    transport: Transport, sync_op: bool, tensor: Tensor, _: Tensor, src: int
) -> CommTask:
    root = arguments.position_of(transport, "src", src)
    tensor = plain(tensor) if transport.rank == root else overwritten(tensor)
    return transport.broadcast(tensor, root, sync_op)


def all_gather(
    tensor_list: list[Tensor] | Tensor,
    tensor: Tensor,
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """Every member gets every member's `tensor`.

    An empty list is filled with new tensors shaped like this rank's. A full list is overwritten,
    and its shapes may differ. A single tensor gets the pieces along dim 0.
    """
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_all_gather, sync_op, tensor_list, tensor)


def _all_gather(
    transport: Transport, sync_op: bool, tensor_list: list[Tensor] | Tensor, tensor: Tensor
) -> CommTask:
    tensor = plain(tensor)
    if isinstance(tensor_list, Tensor):
        whole = overwritten(tensor_list)
        arguments.check_joins_all(transport, "The output", whole, tensor)
        return transport.all_gather_single(whole, tensor, sync_op)
    outputs = _outputs_like(transport, "tensor_list", tensor_list, tensor)
    return transport.all_gather(outputs, tensor, sync_op)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """`dst` gets every member's `tensor`, in a list as for `all_gather`.

    Other ranks ignore the list.
    """
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_gather, sync_op, gather_list, tensor, dst)


def _gather(
    transport: Transport, sync_op: bool, gather_list: list[Tensor] | None, tensor: Tensor, dst: int
) -> CommTask:
    tensor, root, outputs = plain(tensor), arguments.position_of(transport, "dst", dst), []
    if transport.rank == root:
        outputs = _outputs_like(transport, "gather_list", gather_list, tensor)
    return transport.gather(outputs, tensor, root, sync_op)


def scatter(
    tensor: Tensor,
    tensor_list: Sequence[Tensor] | Tensor | None = None,
    src: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """Member i's `tensor` becomes `tensor_list[i]` of `src`. Other ranks' lists are ignored.

    The pieces' shapes may differ. A single tensor is split evenly along dim 0.
    """
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_scatter, sync_op, tensor, tensor_list, src)


def _scatter(
    transport: Transport,
    sync_op: bool,
    tensor: Tensor,
    tensor_list: Sequence[Tensor] | Tensor | None,
    src: int,
) -> CommTask:
    tensor, root, inputs = overwritten(tensor), arguments.position_of(transport, "src", src), []
    if transport.rank == root:
        if isinstance(tensor_list, Tensor):
            arguments.check_joins_all(transport, "The input", plain(tensor_list), tensor)
            tensor_list = tensor_list.reshape(transport.size, *tensor.shape).unbind()
        inputs = arguments.one_per_rank(transport, "tensor_list", tensor_list, tensor)
    return transport.scatter(tensor, inputs, root, sync_op)


def reduce_scatter(
    tensor: Tensor,
    tensor_list: Sequence[Tensor] | Tensor,
    op: ReduceOpLike = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """Member i's `tensor` becomes the reduction of everyone's `tensor_list[i]`.

    `tensor` may itself be in the list. A single tensor is split evenly along dim 0.
    """
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_reduce_scatter, sync_op, tensor, tensor_list, op)


def _reduce_scatter(
    transport: Transport,
    sync_op: bool,
    tensor: Tensor,
    tensor_list: Sequence[Tensor] | Tensor,
    op: ReduceOpLike,
) -> CommTask:
    tensor = overwritten(tensor)
    op = checked_op(op, tensor.dtype)
    if isinstance(tensor_list, Tensor):
        whole = plain(tensor_list)
        arguments.check_joins_all(transport, "The input", whole, tensor)
        return transport.reduce_scatter_single(tensor, whole, op, sync_op)
    inputs = arguments.one_per_rank(transport, "tensor_list", tensor_list, tensor)
    return transport.reduce_scatter(tensor, inputs, op, sync_op)


def alltoall(
    out_tensor_list: list[Tensor],
    in_tensor_list: Sequence[Tensor],
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """`out_tensor_list[j]` on member i becomes `in_tensor_list[i]` of member j.

    An empty output list is filled with new tensors shaped like the inputs. A full one is
    overwritten, and its shapes may differ.
    """
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(_alltoall, sync_op, out_tensor_list, in_tensor_list)


def _alltoall(
    transport: Transport,
    sync_op: bool,
    out_tensor_list: list[Tensor],
    in_tensor_list: Sequence[Tensor],
) -> CommTask:
    outputs, inputs = arguments.alltoall_lists(transport, out_tensor_list, in_tensor_list)
    return transport.alltoall(outputs, inputs, sync_op)


def alltoall_single(
    out_tensor: Tensor,
    in_tensor: Tensor,
    in_split_sizes: Sequence[int] | None = None,
    out_split_sizes: Sequence[int] | None = None,
    group: Group | None = None,
    sync_op: bool = True,
) -> CommTask | None:
    """Split `in_tensor` along dim 0, send piece i to member i, and concatenate what arrives.

    The split sizes count rows. None means equal pieces.
    """
    if (transport := transport_of(group)) is None:
        return None
    return transport.call(
        _alltoall_single, sync_op, out_tensor, in_tensor, out_split_sizes, in_split_sizes
    )


def _alltoall_single(
    transport: Transport,
    sync_op: bool,
    out_tensor: Tensor,
    in_tensor: Tensor,
    out_split_sizes: Sequence[int] | None,
    in_split_sizes: Sequence[int] | None,
) -> CommTask:
    output, tensor = overwritten(out_tensor), plain(in_tensor)
    rows = arguments.split_rows(transport, output, tensor, out_split_sizes, in_split_sizes)
    return transport.alltoall_single(output, tensor, *rows, sync_op)


def barrier(group: Group | None = None) -> None:
    """Block until every member has called it, and earlier collectives of the group are complete."""
    if isinstance(group, Group) and not group.is_member():
        return
    if (transport := transport_of(group)) is not None:
        transport.call(_barrier, True, None, None)


def _barrier(transport: Transport, sync_op: bool, *_: None) -> CommTask:
    return transport.barrier(sync_op)


def wait(tensor: Tensor, group: Group | None = None, use_calc_stream: bool = True) -> None:
    """Block until `tensor` holds the results of the calls that were started in the group.

    It waits for the group's asynchronous collectives, and for the messages that involve `tensor`.
    On a GPU it then synchronizes the current stream, or every stream with `use_calc_stream=False`.
    """
    tensor = plain(tensor)
    if isinstance(group, Group) and not group.is_member():
        return
    if is_initialized() and (transport := transport_of(group)) is not None:
        transport.wait_for_pending(tensor)
    if not tensor.is_cuda:
        return
    if use_calc_stream:
        torch.cuda.current_stream(tensor.device).synchronize()
    else:
        torch.cuda.synchronize(tensor.device)


def _outputs_like(
    transport: Transport, name: str, outputs: list[Tensor] | None, tensor: Tensor
) -> list[Tensor]:
    if isinstance(outputs, list) and not outputs:
        outputs.extend(tensor.new_empty(tensor.shape) for _ in range(transport.size))
    return arguments.one_per_rank(transport, name, outputs, tensor, overwritten)
