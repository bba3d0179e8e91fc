"""Each call is described by a few integers, so that ranks can compare their calls cheaply.

The `signature` is a hash of what must be equal on all ranks. Where sizes are a matter between pairs
of ranks, as in `gather`, no rank knows them all. There each rank adds a hash for every piece that
it sends and subtracts one for every piece that it expects: the `balance`s sum to zero exactly when
every piece is expected as it is sent.

Training repeats the same few calls, so they are cached, and checking costs a dictionary lookup.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import torch

from oarlock.comm.describe import describe_tensor
from oarlock.comm.reduce_op import ReduceOp

Shape: TypeAlias = tuple[int, ...]
Root: TypeAlias = tuple[str, int]
"""A root is the argument's name and the root's global rank."""

_cached = lru_cache(maxsize=4096)


class CallSpec(NamedTuple):
    """A spec holds a call's text for reports, and the hashes by which ranks compare it."""

    text: str
    signature: int
    balance: int = 0


@_cached
def uniform(
    name: str,
    dtype: torch.dtype | None = None,
    shapes: tuple[Shape, ...] = (),
    op: ReduceOp | None = None,
    root: Root | None = None,
) -> CallSpec:
    """Describe a call whose arguments must be the same on every rank."""
    arguments = [_tensors(dtype, shapes)] if dtype else []
    arguments += [] if op is None else [op.name]
    text = _text(name, arguments, root)
    return CallSpec(text, digest(text))


@_cached
def pairwise(
    name: str,
    dtype: torch.dtype,
    rank: int,
    sends: tuple[Shape | None, ...],
    receives: tuple[Shape | None, ...],
    root: Root | None = None,
) -> CallSpec:
    """Describe a call in which `sends[j]` on rank i must match `receives[i]` on rank j."""
    arguments, balance = [], 0
    for label, sign, shapes in (("sends", 1, sends), ("receives", -1, receives)):
        pieces = {peer: shape for peer, shape in enumerate(shapes) if shape is not None}
        if pieces:
            arguments.append(f"{label} {_tensors(dtype, list(pieces.values()))}")
        for peer, shape in pieces.items():
            balance += sign * digest(f"{(rank, peer)[::sign]}{list(shape)}")
    return CallSpec(_text(name, arguments, root), digest(f"{name}{dtype}{root}"), balance)


@_cached
def by_rows(
    dtype: torch.dtype, row: Shape, rank: int, in_rows: tuple[int, ...], out_rows: tuple[int, ...]
) -> CallSpec:
    sends, receives = (tuple((rows, *row) for rows in side) for side in (in_rows, out_rows))
    return pairwise("alltoall_single", dtype, rank, sends, receives)


@_cached
def message(sending: bool, dtype: torch.dtype, shape: Shape, peer: int | None) -> CallSpec:
    """Describe a send or a receive. A send has the same signature as its receive."""
    contents = describe_tensor(dtype, shape)
    text = f"send({contents}, dst={peer})" if sending else f"recv({contents}, src={peer})"
    return CallSpec(text, digest(contents))


def shapes_of(tensors: Iterable[torch.Tensor]) -> tuple[Shape, ...]:
    return tuple([tensor.shape for tensor in tensors])


def digest(text: str) -> int:
    # Python's own hash of a string differs from process to process.
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _text(name: str, arguments: Iterable[str], root: Root | None) -> str:
    return f"{name}({', '.join([*arguments, *([f'{root[0]}={root[1]}'] if root else [])])})"


def _tensors(dtype: torch.dtype, shapes: Sequence[Shape]) -> str:
    if len(set(shapes)) == 1:
        return describe_tensor(dtype, shapes[0])
    return f"[{', '.join(describe_tensor(dtype, shape) for shape in shapes)}]"
