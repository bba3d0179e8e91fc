"""The mailbox sends and receives messages through the shared ring buffers.

Nothing blocks inside: `_advance` moves what it can of every open transfer and returns. A thread
that waits for one transfer advances them all, and a background thread does so while nobody waits.
"""

import contextlib
import ctypes
import itertools
import math
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock._native import shm
from oarlock.base.errors import CollectiveMismatchError, UsageError
from oarlock.base.sites import call_site
from oarlock.comm.calls import Shape, digest
from oarlock.comm.describe import describe_tensor, table
from oarlock.comm.shm.membership import ExitCause, ExitNotice, Membership
from oarlock.comm.staging import Staging
from oarlock.comm.task import DONE, CommTask, PendingTask
from oarlock.comm.work_queue import BackgroundThread

# Python runs signal handlers in the middle of a wait. Nothing else can re-enter a call.
IN_SIGNAL_HANDLER = (
    "{} was called from a signal handler, in the middle of another call of the same group. "
    "Have the handler set a flag, and communicate from the main loop."
)
_ENVELOPE = struct.Struct("qQQ104s128s")


class _Envelope(NamedTuple):
    """An envelope precedes each message, so the receiver can match it, check it and report it."""

    tag: int
    nbytes: int
    signature: int
    contents: bytes
    site: bytes


class _TensorKind(NamedTuple):
    """This is a message's dtype and shape, as text and as a hash."""

    text: str
    signature: int


@lru_cache(maxsize=4096)
def _contents(dtype: torch.dtype, shape: Shape) -> _TensorKind:
    text = describe_tensor(dtype, shape)
    return _TensorKind(text, digest(text))


@lru_cache(maxsize=4096)
def _envelope(tag: int, dtype: torch.dtype, shape: Shape, site: str) -> tuple[_TensorKind, bytes]:
    contents, nbytes = _contents(dtype, shape), math.prod(shape) * dtype.itemsize
    words = contents.text.encode(), site.encode(errors="replace")[-128:]
    return contents, _ENVELOPE.pack(tag, nbytes, contents.signature, *words)


@lru_cache(maxsize=4096)
def _opened(packed: bytes) -> _Envelope:
    return _Envelope._make(_ENVELOPE.unpack(packed))


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")


@dataclass(slots=True, eq=False)
class _OpenTransfer:
    """This tracks a send or a receive that has not finished."""

    sending: bool
    peer: int | None
    tag: int
    contents: _TensorKind
    site: str
    stage: Staging
    address: int
    remaining: int
    #: This is the part of a send's envelope that has yet to be written.
    envelope: bytes = b""
    done: bool = False
    #: The future resolves to the peer. A blocking call has none, as making one costs microseconds.
    future: Future[int | None] | None = None

    def count_written(self, nbytes: int) -> None:
        payload = max(nbytes - len(self.envelope), 0)
        self.envelope = self.envelope[nbytes:]
        self.address += payload
        self.remaining -= payload


@dataclass(slots=True, eq=False)
class _UnexpectedMessage:
    """This message blocked one with another tag, so it was moved to private memory."""

    peer: int
    envelope: _Envelope
    data: Tensor
    address: int
    remaining: int


class Mailbox:
    """A mailbox holds one rank's open sends and receives in one group."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._peers = [peer for peer in range(len(membership.ranks)) if peer != membership.rank]
        self._lock = threading.RLock()
        self._advancing = False
        self._outgoing: dict[int, deque[_OpenTransfer]] = {}
        self._posted: list[_OpenTransfer] = []
        self._incoming: dict[int, _OpenTransfer | _UnexpectedMessage] = {}
        self._unexpected: list[_UnexpectedMessage] = []
        self.background = BackgroundThread(self._work_in_background, shm.mark_background_thread)

    def send(self, tensor: Tensor, peer: int, tag: int, sync: bool) -> CommTask:
        membership, stage, site = self._membership, Staging(), call_site()
        data = stage.read(tensor)
        contents, envelope = _envelope(tag, data.dtype, data.shape, site)
        if membership.failure:
            membership.check_usable()
        if membership.has_posted_exit(peer):
            # A small message would fit in the ring, and nobody would ever learn that it was lost.
            error = membership.lost([peer], self._describe(True, contents, peer))
            membership.fail(error)
            raise error
        address, nbytes = data.data_ptr(), data.nbytes
        with self._lock:
            written = 0
            if peer not in self._outgoing:
                written = membership.channel.write(peer, envelope, (address, nbytes))
                if written == len(envelope) + nbytes:
                    return DONE if sync else CommTask()
            transfer = _OpenTransfer(
                True, peer, tag, contents, site, stage, address, nbytes, envelope
            )
            transfer.future = None if sync else Future()
            transfer.count_written(written)
            self._outgoing.setdefault(peer, deque()).append(transfer)
        return self._follow(transfer)

    def recv(self, tensor: Tensor, peer: int | None, tag: int, sync: bool) -> CommTask:
        stage = Staging()
        data = stage.write(tensor)
        contents, address = _contents(data.dtype, data.shape), data.data_ptr()
        transfer = _OpenTransfer(
            False, peer, tag, contents, call_site(), stage, address, data.nbytes
        )
        transfer.future = None if sync else Future()
        with self._lock:
            self._posted.append(transfer)
        return self._follow(transfer)

    def wait_for_messages_of(self, tensor: Tensor) -> None:
        with self._lock:
            transfers = [each for each in self._open_transfers() if each.stage.involves(tensor)]
        for transfer in transfers:
            self._work_until(partial(getattr, transfer, "done"), transfer)

    def never_received(self) -> UsageError | None:
        """Return the error for a message that is still unread when the group ends.

        Its sender cannot know, because a small send completes at once.
        """
        with self._lock:
            parked = [
                each for each in self._incoming.values() if isinstance(each, _UnexpectedMessage)
            ]
            left = [(each.peer, each.envelope) for each in (*self._unexpected, *parked)] or [
                (peer, _opened(packed))
                for peer in self._peers
                if (packed := self._membership.channel.read_envelope(peer))
            ]
        if not left:
            return None
        (peer, sent), ranks = left[0], self._membership.ranks
        return UsageError(
            f"Rank {ranks[self._membership.rank]} never received the {_text(sent.contents)} that "
            f"rank {ranks[peer]} sent it at {_text(sent.site)}."
        )

    def _follow(self, transfer: _OpenTransfer) -> CommTask:
        if transfer.future is None:
            self._work_until(lambda: transfer.done, transfer)
            return DONE
        self._work_until(lambda: True, transfer)
        if not transfer.done:
            self.background.wake()
            self._membership.channel.wake()
        return PendingTask(transfer.future, lambda future: self._work_until(future.done, transfer))

    def _work_in_background(self) -> None:
        # A failure reaches the user through the transfers' futures.
        with contextlib.suppress(Exception):
            self._work_until(lambda: not (self._outgoing or self._posted or self._incoming), None)

    def _work_until(self, finished: Callable[[], bool], awaited: _OpenTransfer | None) -> None:
        membership = self._membership
        stalled_since = None
        try:
            while True:
                if membership.failure and not (awaited and awaited.done):
                    membership.check_usable()
                seen = membership.channel.mail_count()
                with self._lock:
                    self._advance()
                    if finished():
                        return
                if membership.channel.await_mail(seen):
                    stalled_since = None
                    continue
                stalled_since = stalled_since or time.monotonic()
                # A receive may be posted long before its message: only a waiter can time out.
                self._check_peers(awaited, time.monotonic() - stalled_since if awaited else 0)
        except BaseException as error:
            membership.fail(error)
            self._abandon(error)
            raise

    def _advance(self) -> None:
        if self._advancing:
            raise UsageError(IN_SIGNAL_HANDLER.format("A send or receive"))
        self._advancing = True
        try:
            self._move_what_can_move()
        finally:
            self._advancing = False

    def _move_what_can_move(self) -> None:
        if self._outgoing:
            for peer in tuple(self._outgoing):
                self._write_to(peer)
        if self._unexpected:
            self._deliver_unexpected()
        for peer in self._sources():
            self._read_from(peer)

    def _sources(self) -> list[int]:
        sources = list(self._incoming)
        for transfer in self._posted:
            if transfer.peer is None:
                return self._peers
            if transfer.peer not in sources:
                sources.append(transfer.peer)
        return sources

    def _write_to(self, peer: int) -> None:
        while queue := self._outgoing.get(peer):
            transfer = queue[0]
            written = self._membership.channel.write(
                peer, transfer.envelope, (transfer.address, transfer.remaining)
            )
            transfer.count_written(written)
            if transfer.envelope or transfer.remaining:
                return
            queue.popleft()
            if not queue:
                del self._outgoing[peer]
            self._complete(transfer)

    def _read_from(self, peer: int) -> None:
        channel = self._membership.channel
        # A message that nobody has asked for stays in the ring, and holds its sender back.
        while True:
            if (target := self._incoming.get(peer)) is None:
                if (packed := channel.read_envelope(peer)) is None:
                    return
                target = self._destination(peer, _opened(packed))
                self._incoming[peer] = target
            received = channel.read(peer, (target.address, target.remaining))
            target.address += received
            target.remaining -= received
            if target.remaining:
                return
            del self._incoming[peer]
            if isinstance(target, _OpenTransfer):
                self._complete(target)
            else:
                self._unexpected.append(target)
                self._deliver_unexpected()
            if not self._posted or peer not in self._sources():
                return

    def _destination(self, peer: int, envelope: _Envelope) -> _OpenTransfer | _UnexpectedMessage:
        if receive := self._claim_receive(peer, envelope):
            return receive
        data = torch.empty(envelope.nbytes, dtype=torch.uint8, device="cpu")
        return _UnexpectedMessage(peer, envelope, data, data.data_ptr(), envelope.nbytes)

    def _deliver_unexpected(self) -> None:
        for message in tuple(self._unexpected):
            if receive := self._claim_receive(message.peer, message.envelope):
                self._unexpected.remove(message)
                ctypes.memmove(receive.address, message.data.data_ptr(), receive.remaining)
                self._complete(receive)

    def _claim_receive(self, peer: int, envelope: _Envelope) -> _OpenTransfer | None:
        """Remove and return the oldest posted receive that matches this message."""
        for receive in self._posted:
            if receive.tag == envelope.tag and receive.peer in (peer, None):
                if receive.contents.signature != envelope.signature:
                    raise self._refusal(peer, envelope, receive)
                self._posted.remove(receive)
                receive.peer = peer
                return receive
        return None

    @staticmethod
    def _complete(transfer: _OpenTransfer) -> None:
        transfer.stage.finish()
        transfer.done = True
        if transfer.future:
            transfer.future.set_result(transfer.peer)

    def _open_transfers(self) -> list[_OpenTransfer]:
        arriving = [each for each in self._incoming.values() if isinstance(each, _OpenTransfer)]
        return [*itertools.chain(*self._outgoing.values()), *arriving, *self._posted]

    def _check_peers(self, awaited: _OpenTransfer | None, waited: float) -> None:
        with self._lock:
            for transfer in self._open_transfers():
                self._membership.check_awaited(
                    partial(self._needed_by, transfer),
                    self._describe(transfer.sending, transfer.contents, transfer.peer),
                    waited if transfer is awaited else 0,
                )

    def _needed_by(self, transfer: _OpenTransfer) -> list[int]:
        remaining = [peer for peer in self._peers if not self._membership.is_gone(peer)]
        self._advance()
        if transfer.done:
            return []
        # Any one peer can answer a receive from anyone.
        return (remaining or self._peers) if transfer.peer is None else [transfer.peer]

    def _abandon(self, error: BaseException) -> None:
        with self._lock:
            transfers = self._open_transfers()
            self._outgoing.clear()
            self._incoming.clear()
            self._posted.clear()
        for transfer in transfers:
            if transfer.future:
                transfer.future.set_exception(error)

    def _describe(self, sending: bool, contents: _TensorKind, peer: int | None) -> str:
        rank = None if peer is None else self._membership.ranks[peer]
        return (
            f"send({contents.text}, dst={rank})"
            if sending
            else f"recv({contents.text}, src={rank})"
        )

    def _refusal(
        self, peer: int, sent: _Envelope, receive: _OpenTransfer
    ) -> CollectiveMismatchError:
        ranks = self._membership.ranks
        sender, receiver = ranks[peer], ranks[self._membership.rank]
        contents, site = _text(sent.contents), _text(sent.site)
        accounts = {
            f"send({contents}, dst={receiver})   {site}": [sender],
            f"{self._describe(False, receive.contents, receive.peer)}   {receive.site}": [receiver],
        }
        error = CollectiveMismatchError(
            f"A message is not what its receiver expects.\n{table(accounts)}\n"
            "Messages between two ranks arrive in the order sent, and each must have the dtype and "
            "shape of the tensor that receives it."
        )
        self._membership.fail(error, ExitNotice(ExitCause.REFUSED_MESSAGE, str(error)))
        return error
