"""A transport moves a group's bytes. This module defines its interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.self_messages import SelfMessages
from oarlock.comm.task import CommTask

#: A call that nobody waits for gets this long to finish when its group is closed.
SECONDS_TO_FINISH = 5.0


class BucketSpec(NamedTuple):
    """A spec gives the size, dtype and device of a bucket to allocate."""

    numel: int
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Bucket:
    """A bucket is a flat tensor, placed where its transport can all-reduce it fastest."""

    tensor: Tensor
    all_reduce: Callable[[ReduceOp, bool], CommTask]


class Transfer(NamedTuple):
    """A transfer is one send or receive of a batch."""

    sending: bool
    tensor: Tensor
    peer: int


class Transport(ABC):
    """A transport runs the collectives of one group, for one member.

    Roots and peers are positions in the group. Tensors have passed `staging.plain`, ops have passed
    `checked_op`, and lists hold one tensor for each member, or none where only the root has a list.
    Sizes in a list may differ. With `sync`, the outputs are valid on return.
    """

    #: This is True if an asynchronous call runs in parallel with the caller's computation.
    overlaps: bool
    #: The small tensors that carry counts, flags and pickles go on this device.
    control_device = torch.device("cpu")
    #: This is True if only this user can send bytes through the transport.
    is_private = False

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank = rank
        self.size = len(ranks)
        self.ranks = list(ranks)
        self.closed = False
        self._self_messages = SelfMessages(ranks[rank])

    def call(
        self, function: Callable[..., CommTask], sync: bool, output: Any, input: Any, *settings: Any
    ) -> CommTask:
        """Return `function(self, sync, output, input, *settings)`, which checks and makes one call.

        `output` and `input` are each a tensor, a list of tensors or None. The function lives as
        long as the process, and what it does depends on neither values nor addresses. So a
        transport may repeat its call without running it.
        """
        return function(self, sync, output, input, *settings)

    def unraised_failure(self) -> BaseException | None:
        """Return the failure that has ended the group, if no call has raised it yet."""
        return None

    def wait_for_pending(self, tensor: Tensor | None) -> None:  # noqa: B027
        """Wait for all asynchronous collectives, and for the messages that involve `tensor`."""

    def abandon(self) -> None:  # noqa: B027
        """Cancel the calls in flight, because the process is exiting with an uncaught error."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def barrier(self, sync: bool) -> CommTask: ...

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: ReduceOp, sync: bool) -> CommTask: ...

    @abstractmethod
    def reduce(self, tensor: Tensor, root: int, op: ReduceOp, sync: bool) -> CommTask: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor, root: int, sync: bool) -> CommTask: ...

    @abstractmethod
    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, sync: bool) -> CommTask: ...

    @abstractmethod
    def all_gather_single(self, output: Tensor, tensor: Tensor, sync: bool) -> CommTask: ...

    @abstractmethod
    def gather(
        self, outputs: Sequence[Tensor], tensor: Tensor, root: int, sync: bool
    ) -> CommTask: ...

    @abstractmethod
    def scatter(
        self, output: Tensor, inputs: Sequence[Tensor], root: int, sync: bool
    ) -> CommTask: ...

    @abstractmethod
    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, sync: bool
    ) -> CommTask: ...

    @abstractmethod
    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, op: ReduceOp, sync: bool
    ) -> CommTask: ...

    @abstractmethod
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], sync: bool
    ) -> CommTask: ...

    @abstractmethod
    def alltoall_single(
        self,
        output: Tensor,
        tensor: Tensor,
        out_rows: tuple[int, ...],
        in_rows: tuple[int, ...],
        sync: bool,
    ) -> CommTask: ...

    @abstractmethod
    def _send(self, tensor: Tensor, peer: int, tag: int, sync: bool) -> CommTask: ...

    @abstractmethod
    def _recv(self, tensor: Tensor, peer: int | None, tag: int, sync: bool) -> CommTask: ...

    def send(self, tensor: Tensor, peer: int, tag: int, sync: bool) -> CommTask:
        if peer == self.rank:
            return self._self_messages.send(tensor, tag, sync)
        return self._send(tensor, peer, tag, sync)

    def recv(self, tensor: Tensor, peer: int | None, tag: int, sync: bool) -> CommTask:
        """Receive a message. `peer=None` takes the first with this tag from any other member."""
        if peer == self.rank or self.size == 1:
            return self._self_messages.recv(tensor, tag, sync)
        return self._recv(tensor, peer, tag, sync)

    def start_transfers(self, transfers: Sequence[Transfer]) -> list[CommTask]:
        """Start sends and receives that must not wait for each other, whatever their order."""
        return [
            (self.send if sending else self.recv)(tensor, peer, 0, False)
            for sending, tensor, peer in transfers
        ]

    def allocate_buckets(self, specs: Sequence[BucketSpec]) -> list[Bucket]:
        """Allocate zeroed buckets. Every member must call this, with the same sizes."""
        tensors = [torch.zeros(numel, dtype=dtype, device=device) for numel, dtype, device in specs]
        return [Bucket(tensor, partial(self.all_reduce, tensor)) for tensor in tensors]
