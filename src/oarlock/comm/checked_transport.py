"""Gloo and NCCL compare nothing and remember nothing. This keeps their calls in ledgers."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import (
    CollectiveMismatchError,
    CollectiveTimeoutError,
    OarlockError,
    RankLostError,
)
from oarlock.base.flags import flag
from oarlock.base.sites import call_site
from oarlock.comm import calls
from oarlock.comm.c10d_transport import C10dTransport
from oarlock.comm.calls import Call
from oarlock.comm.describe import disagreement
from oarlock.comm.pickles import everyones
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.task import DONE, Task
from oarlock.comm.transport import SECONDS_TO_FINISH, Transfer, Transport
from oarlock.comm.watch import process
from oarlock.comm.watch.ledger import Book, Entry, Ledger

_OF_PEERS = CollectiveMismatchError, CollectiveTimeoutError, RankLostError


class _CheckedTask(Task):
    def __init__(self, task: Task, finish: Callable[[Callable[[], object]], None]) -> None:
        self._task, self._finish = task, finish

    def wait(self) -> bool:
        self._finish(self._task.wait)
        return True

    def is_completed(self) -> bool:
        return self._task.is_completed()


class CheckedTransport(Transport):
    """As on `shm`, the first failure ends the group."""

    def __init__(self, inner: C10dTransport) -> None:
        super().__init__(inner.rank, inner.ranks)
        self.overlaps, self.home, self._inner = inner.overlaps, inner.home, inner
        self._book = Book(inner.ranks, self._fail)
        self._ledger = self._book.collectives
        self._failure: OarlockError | None = None
        self._has_raised = False
        #: The first that a call in the background has ended with.
        self._task_failure: BaseException | None = None
        process.OPEN_TRANSPORTS.add(self)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        failure = self._unheard_failure()
        self._book.close()
        self._inner.close()
        if failure:
            process.note_unheard(failure)

    def _unheard_failure(self) -> BaseException | None:
        """Gloo waits for its collectives before it lets a group go, so they get no deadline."""
        if self._has_raised or self not in process.OPEN_TRANSPORTS:
            return None
        deadline = time.monotonic() + SECONDS_TO_FINISH
        while (unfinished := self._book.unfinished()) and not self._failure:
            if time.monotonic() > deadline and not self._ledger.wait():
                self._fail(unfinished)
            time.sleep(0.001)
        return self._failure or self._task_failure or self._own_mail.unheard_failure()

    def _has_ended(self, task: Task) -> bool:
        if has_arrived := task.has_arrived():
            self._task_failure = self._task_failure or task.failure()
        return has_arrived

    def barrier(self, sync: bool) -> Task:
        return self._collective(calls.uniform("barrier"), None, sync, self._inner.barrier)

    def all_reduce(self, tensor: Tensor, op: ReduceOp, sync: bool) -> Task:
        call = calls.uniform("all_reduce", tensor.dtype, (tensor.shape,), op)
        return self._collective(call, tensor, sync, self._inner.all_reduce, tensor, op)

    def reduce(self, tensor: Tensor, root: int, op: ReduceOp, sync: bool) -> Task:
        call = calls.uniform("reduce", tensor.dtype, (tensor.shape,), op, ("dst", self.ranks[root]))
        return self._collective(call, tensor, sync, self._inner.reduce, tensor, root, op)

    def broadcast(self, tensor: Tensor, root: int, sync: bool) -> Task:
        source = "src", self.ranks[root]
        call = calls.uniform("broadcast", tensor.dtype, (tensor.shape,), None, source)
        return self._collective(call, tensor, sync, self._inner.broadcast, tensor, root)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, sync: bool) -> Task:
        call = calls.uniform("all_gather", tensor.dtype, calls.shapes_of(outputs))
        return self._collective(call, tensor, sync, self._inner.all_gather, outputs, tensor)

    def all_gather_single(self, output: Tensor, tensor: Tensor, sync: bool) -> Task:
        call = calls.uniform("all_gather", tensor.dtype, (tensor.shape,))
        return self._collective(call, tensor, sync, self._inner.all_gather_single, output, tensor)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int, sync: bool) -> Task:
        sides = self._only(tensor, root), calls.shapes_of(outputs)
        call = calls.pairwise("gather", tensor.dtype, self.rank, *sides, ("dst", self.ranks[root]))
        return self._collective(call, tensor, sync, self._inner.gather, outputs, tensor, root)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int, sync: bool) -> Task:
        sides = calls.shapes_of(inputs), self._only(output, root)
        call = calls.pairwise("scatter", output.dtype, self.rank, *sides, ("src", self.ranks[root]))
        return self._collective(call, output, sync, self._inner.scatter, output, inputs, root)

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, sync: bool
    ) -> Task:
        call = calls.uniform("reduce_scatter", output.dtype, calls.shapes_of(inputs), op)
        return self._collective(call, output, sync, self._inner.reduce_scatter, output, inputs, op)

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, op: ReduceOp, sync: bool
    ) -> Task:
        call = calls.uniform("reduce_scatter", output.dtype, (output.shape,), op)
        collective = self._inner.reduce_scatter_single
        return self._collective(call, output, sync, collective, output, tensor, op)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], sync: bool) -> Task:
        sides = calls.shapes_of(inputs), calls.shapes_of(outputs)
        call = calls.pairwise("alltoall", inputs[0].dtype, self.rank, *sides)
        return self._collective(call, inputs[0], sync, self._inner.alltoall, outputs, inputs)

    def alltoall_single(
        self,
        output: Tensor,
        tensor: Tensor,
        out_rows: tuple[int, ...],
        in_rows: tuple[int, ...],
        sync: bool,
    ) -> Task:
        call = calls.by_rows(tensor.dtype, tuple(tensor.shape)[1:], self.rank, in_rows, out_rows)
        given = output, tensor, out_rows, in_rows
        return self._collective(call, tensor, sync, self._inner.alltoall_single, *given)

    def _send(self, tensor: Tensor, peer: int, tag: int, sync: bool) -> Task:
        start = functools.partial(self._inner.send, tensor, peer, tag, sync)
        return self._run(*self._message(True, tensor, peer, tag), tensor, sync, start)

    def _recv(self, tensor: Tensor, peer: int | None, tag: int, sync: bool) -> Task:
        start = functools.partial(self._inner.recv, tensor, peer, tag, sync)
        return self._run(*self._message(False, tensor, peer, tag), tensor, sync, start)

    def start_transfers(self, transfers: Sequence[Transfer]) -> list[Task]:
        if not any(self._inner.uses_nccl(each.tensor) for each in transfers):
            return super().start_transfers(transfers)
        self._check_usable()
        tasks = self._inner.start_transfers(transfers)
        for index, (sending, tensor, peer) in enumerate(transfers):
            if peer != self.rank:
                route = self._message(sending, tensor, peer, 0)
                tasks[index] = self._run(*route, tensor, False, [tasks[index]].pop)
        return tasks

    def _only(self, tensor: Tensor, position: int) -> tuple[calls.Shape | None, ...]:
        return tuple(tensor.shape if each == position else None for each in range(self.size))

    def _message(
        self, sending: bool, tensor: Tensor, peer: int | None, tag: int
    ) -> tuple[Ledger, Call]:
        ends: tuple[Any, Any] = (self.rank, peer) if sending else (peer, self.rank)
        other = None if peer is None else self.ranks[peer]
        call = calls.message(sending, tensor.dtype, tensor.shape, other)
        return self._book.route(*ends, tag), call

    def _collective(
        self, call: Call, tensor: Tensor | None, sync: bool, start: Callable[..., Task], *args: Any
    ) -> Task:
        def checked_and_started() -> Task:
            if flag("FLAGS_check_collectives"):
                self._check_first(call)
            return start(*args, sync)

        return self._run(self._ledger, call, tensor, sync, checked_and_started)

    def _check_first(self, call: Call) -> None:
        theirs = everyones(self._inner, (call, call_site()))
        signatures, balances = ({x.signature for x, _ in theirs}, [x.balance for x, _ in theirs])
        if len(signatures) > 1 or sum(balances):
            ranks_by_call: dict[str, list[int]] = {}
            for rank, (each, site) in zip(self.ranks, theirs, strict=True):
                ranks_by_call.setdefault(f"{each.text}   {site}", []).append(rank)
            self._ledger.is_compared = False  # all have heard, and nothing was sent
            report = disagreement(f"call {self._ledger.calls}", self._ledger.title, ranks_by_call)
            self._failure = CollectiveMismatchError(report)
            raise self._failure

    def _run(
        self,
        ledger: Ledger,
        call: Call,
        tensor: Tensor | None,
        sync: bool,
        start: Callable[[], Task],
    ) -> Task:
        self._check_usable()
        entry = ledger.begin(call, call_site())
        gpu = tensor.device if tensor is not None and self._inner.uses_nccl(tensor) else None
        task = self._guarded(ledger, entry, start)

        def finish(wait: Callable[[], object]) -> None:
            self._guarded(ledger, entry, wait)
            if gpu is not None:  # the host has not waited, but only told the stream to
                entry.is_done = torch.cuda.current_stream(gpu).record_event().query
            else:
                entry.finish()

        if sync:
            finish(DONE.wait)
            return DONE
        # NCCL ends the process itself when a call fails.
        entry.is_done = task.has_arrived if gpu else functools.partial(self._has_ended, task)
        return _CheckedTask(task, finish)

    def _guarded(self, ledger: Ledger, entry: Entry, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except BaseException as error:
            if isinstance(error, _OF_PEERS) and not self._failure:
                wait = ledger.wait_for(entry)
                self._fail(process.explain(wait, error))
            entry.finish()
            if self._failure is None or not isinstance(error, RuntimeError):
                self._has_raised |= not isinstance(error, Exception)  # such as Ctrl-C
                raise
        self._has_raised = True
        raise self._failure from None

    def _check_usable(self) -> None:
        if self._failure is None:
            return
        was_raised, self._has_raised = self._has_raised, True
        earlier = f"An earlier failure ended {self._ledger.title}. Destroy it and make a new one. "
        raise type(self._failure)(f"{earlier}The failure was:\n" * was_raised + str(self._failure))

    def _fail(self, error: OarlockError) -> None:
        if self._failure is None:
            self._failure = error
            self._inner.break_off(error)
