"""These checks of a call's arguments need no communication, so a refused call has sent nothing."""

import operator
from collections.abc import Callable, Sequence

from torch import Tensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.base.words import name_ranks
from oarlock.comm.describe import describe_tensor
from oarlock.comm.staging import overwritten, plain
from oarlock.comm.transport import Transport

_OUTPUT_FIRST = "The output comes first, as in Paddle 3; Paddle 2.6 took the input first."


def position_of(transport: Transport, name: str, global_rank: int | None) -> int:
    """Convert the global rank given as the argument `name` to a position in the group."""
    if global_rank not in transport.ranks:
        raise ArgumentError(
            f"{name}={global_rank!r} is not in the group of {name_ranks(transport.ranks)}. "
            f"{name} is an int: a rank in the whole job, not a position in the group."
        )
    return transport.ranks.index(global_rank)


def one_per_rank(
    transport: Transport,
    name: str,
    tensors: Sequence[Tensor] | None,
    own: Tensor,
    check: Callable[[object], Tensor] = plain,
) -> list[Tensor]:
    """Check for one tensor per member, all with the dtype and device of `own`.

    This rank's must also have its shape.
    """
    if not isinstance(tensors, (list, tuple)) or len(tensors) != transport.size:
        raise _not_a_full_list(transport, name, tensors)
    checked = [check(tensor) for tensor in tensors]
    for tensor in checked:
        if tensor.dtype is not own.dtype or tensor.is_cpu is not own.is_cpu:
            raise _unlike(name, tensor, own)
    if checked[transport.rank].shape != own.shape:
        raise ArgumentError(
            f"{name}[{transport.rank}] is this rank's own piece, so it must be {_describe(own)}, "
            f"but is {_describe(checked[transport.rank])}."
        )
    return checked


def check_holds_all(transport: Transport, name: str, whole: Tensor, piece: Tensor) -> None:
    """`whole` must have room for exactly one `piece` from each member."""
    if whole.dtype is not piece.dtype or whole.is_cpu is not piece.is_cpu:
        raise _unlike(name, whole, piece)
    if whole.numel() != transport.size * piece.numel():
        raise _not_joined(transport, name, whole, piece)


def check_joins_all(transport: Transport, name: str, whole: Tensor, piece: Tensor) -> None:
    """`whole` must be the members' pieces along dim 0: concatenated, stacked, or flattened."""
    check_holds_all(transport, name, whole, piece)
    shape, each = tuple(whole.shape), tuple(piece.shape)
    if len(shape) > 1 and len(each) > 1 and shape[1:] != each[1:] and shape[1:] != each:
        raise _not_joined(transport, name, whole, piece)


def alltoall_lists(
    transport: Transport, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    if isinstance(inputs, list) and not inputs:
        raise ArgumentError(f"alltoall was given an empty in_tensor_list. {_OUTPUT_FIRST}")
    if not isinstance(inputs, (list, tuple)) or len(inputs) != transport.size:
        raise _not_a_full_list(transport, "in_tensor_list", inputs)
    own = plain(inputs[transport.rank])
    inputs = one_per_rank(transport, "in_tensor_list", inputs, own)
    if isinstance(outputs, list) and not outputs:
        outputs.extend(tensor.new_empty(tensor.shape) for tensor in inputs)
    return one_per_rank(transport, "out_tensor_list", outputs, own, overwritten), inputs


def split_rows(
    transport: Transport,
    output: Tensor,
    tensor: Tensor,
    out_sizes: Sequence[int] | None,
    in_sizes: Sequence[int] | None,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How many rows `alltoall_single` receives from each member, and how many it sends."""
    if output.dtype is not tensor.dtype or output.is_cpu is not tensor.is_cpu:
        raise _unlike("out_tensor", output, tensor)
    out_shape, in_shape = tuple(output.shape), tuple(tensor.shape)
    if not out_shape or not in_shape or out_shape[1:] != in_shape[1:]:
        raise ArgumentError(
            "alltoall_single splits dim 0, so both tensors need one and must agree in the other "
            f"dims. The output is {_describe(output)} and the input {_describe(tensor)}."
        )
    out_rows = _rows(transport, "out", out_shape[0], out_sizes)
    in_rows = _rows(transport, "in", in_shape[0], in_sizes)
    if out_rows[transport.rank] != in_rows[transport.rank]:
        raise ArgumentError(
            f"Rank {transport.ranks[transport.rank]} sends itself {in_rows[transport.rank]} rows "
            f"but expects {out_rows[transport.rank]}. {_OUTPUT_FIRST}"
        )
    return out_rows, in_rows


def _rows(
    transport: Transport, side: str, total: int, sizes: Sequence[int] | None
) -> tuple[int, ...]:
    if sizes is None or len(sizes) == 0:
        if total % transport.size:
            raise ArgumentError(
                f"{side}_tensor has {total} rows, which {transport.size} ranks cannot split "
                f"equally. Give {side}_split_sizes."
            )
        return (total // transport.size,) * transport.size
    try:
        rows = tuple(map(operator.index, sizes))
    except TypeError:
        raise ArgumentTypeError(f"{side}_split_sizes must hold ints, not {sizes!r}.") from None
    if len(rows) != transport.size or sum(rows) != total or min(rows) < 0:
        raise ArgumentError(
            f"{side}_split_sizes must be {transport.size} counts that add up to {side}_tensor's "
            f"{total} rows, but is {list(rows)}. {_OUTPUT_FIRST}"
        )
    return rows


def _describe(tensor: Tensor) -> str:
    return describe_tensor(tensor.dtype, tensor.shape)


def _not_a_full_list(transport: Transport, name: str, given: object) -> Exception:
    wanted = f"{name} must be a list of {transport.size} tensors, one for each rank of the group"
    if isinstance(given, (list, tuple)):
        return ArgumentError(f"{wanted}, but has {len(given)}.")
    if given is None:
        return ArgumentError(f"{wanted}, but is None.")
    return ArgumentTypeError(f"{wanted}, not a {type(given).__name__}.")


def _not_joined(transport: Transport, name: str, whole: Tensor, piece: Tensor) -> ArgumentError:
    return ArgumentError(
        f"{name} must hold {transport.size} pieces of {_describe(piece)} along dim 0, "
        f"but is {_describe(whole)}."
    )


def _unlike(name: str, tensor: Tensor, other: Tensor) -> ArgumentError:
    return ArgumentError(
        f"The tensors of one call must share a dtype and a device, but {name} holds "
        f"{_describe(tensor)} on {tensor.device}, beside {_describe(other)} on {other.device}."
    )
