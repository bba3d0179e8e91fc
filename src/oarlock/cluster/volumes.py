"""The bytes that a message puts between each pair of ranks, under the algorithm that runs it."""

from typing import Any

from torch import fx

from oarlock.base.dtypes import to_torch_dtype
from oarlock.base.errors import ArgumentError
from oarlock.graph.program import Message, meta_of

_POINT_TO_POINT = ("send", "recv")
#: How many times a ring passes on each rank's share of the tensor.
ROUNDS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


def sent_by(message: Message, rank: int) -> dict[int, int]:
    """In a step, by receiver."""
    kind, ranks, nbytes, times = message
    if rank not in ranks or len(ranks) == 1:
        return {}
    size, position = len(ranks), ranks.index(rank)
    if kind == "all_to_all":
        return {peer: times * nbytes // size for peer in ranks if peer != rank}
    if kind in ROUNDS:
        return {ranks[(position + 1) % size]: times * ROUNDS[kind] * nbytes * (size - 1) // size}
    # A broadcast goes along the ring from its root, and a send is a broadcast between two.
    return dict.fromkeys(ranks[position + 1 : position + 2], times * nbytes)


def message_of(op: Any) -> Message | None:
    return meta_of(op).message if isinstance(op, fx.Node) else None


def is_collective_comm_op(op: fx.Node) -> bool:
    """Whether an operator of a program is a collective."""
    return (message := message_of(op)) is not None and message.kind not in _POINT_TO_POINT


def is_p2p_comm_op(op: fx.Node) -> bool:
    """Whether it is a send or a receive."""
    return (message := message_of(op)) is not None and message.kind in _POINT_TO_POINT


def get_comm_volume(comm_op: fx.Node, src_rank: int, tgt_rank: int) -> int | None:
    """The bytes that the operator sends from one rank to the other in a step; None if none."""
    message = message_of(comm_op)
    return None if message is None else sent_by(message, src_rank).get(tgt_rank)


def get_dtype_bytes(dtype: Any) -> int:
    """The size of an element of PyTorch's or NumPy's dtype, or of the dtype with that name."""
    try:
        return to_torch_dtype(dtype).itemsize
    except TypeError as error:
        raise ArgumentError(str(error)) from None
