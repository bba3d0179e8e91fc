"""This transport records Gloo and NCCL calls, which those backends neither compare nor log."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from oarlock.comm.c10d.transport import C10dTransport
from oarlock.comm.calls import CallSpec
from oarlock.comm.describe import disagreement
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.staging import share_storage
from oarlock.comm.task import DONE, CommTask
from oarlock.comm.transport import SECONDS_TO_FINISH, Transfer, Transport
from oarlock.comm.waits import waiting_in
from oarlock.comm.watch import process
from oarlock.comm.watch.flight_recorder import CallLog, CallRecord, GroupLog

_OF_PEERS = CollectiveMismatchError, CollectiveTimeoutError, RankLostError
_SECONDS_TO_CANCEL = 1.0


class _CheckedTask(CommTask):
    """This task reports its outcome to the flight recorder when it is waited for."""

    def __init__(self, task: CommTask, finish: Callable[[Callable[[], object]], None]) -> None:
        self._task, self._finish = task, finish

    def wait(self) -> bool:
        self._finish(self._task.wait)
        return True

    def is_completed(self) -> bool:
        return self._task.is_completed()


class _Unwaited(NamedTuple):
    """An asynchronous call is tracked until it is waited for, since that delivers its results."""

    task: CommTask
    finish: Callable[[Callable[[], object]], None]
    #: This is the tensor of a message, and None for a collective.
    message: Tensor | None
    #: The reference has a callback that runs when the caller drops its task.
    handle: weakref.ref[CommTask]


class CheckedTransport(Transport):
    """This wrapper records every call for the watchdog. As on `shm`, a failure ends the group."""

    def __init__(self, inner: C10dTransport) -> None:
        super().__init__(inner.rank, inner.ranks)
        self._inner = inner
        self.overlaps, self.control_device = inner.overlaps, inner.control_device
        self._group_log = GroupLog(inner.ranks, self._fail)
        self._log = self._group_log.collectives
        self._failure: OarlockError | None = None
        self._has_raised = False
        #: This is the first error with which an asynchronous call has ended.
        self._task_failure: BaseException | None = None
        self._unwaited: dict[CallRecord, _Unwaited] = {}
        self._dropped: list[CallRecord] = []
        process.OPEN_TRANSPORTS.add(self)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        failure = self._unobserved_failure()
        self._group_log.close()
        self._inner.close()
        self._unwaited.clear()
        if failure:
            process.note_unobserved(failure)

    def abandon(self) -> None:
        if not self.closed and (unfinished := self._group_log.unfinished()):
            self._fail(unfinished)
            deadline = time.monotonic() + _SECONDS_TO_CANCEL
            while self._group_log.unfinished() and time.monotonic() < deadline:
                time.sleep(0.001)
        self._has_raised = True
        self.close()

    def wait_for_pending(self, tensor: Tensor | None) -> None:
        for task, finish, message, _ in list(self._unwaited.values()):
            if message is None or (tensor is not None and share_storage(message, tensor)):
                finish(task.wait)

    def _unobserved_failure(self) -> BaseException | None:
        """Wait for the calls in flight, and return a failure that the script has not seen.

        Collectives get no deadline, because Gloo would wait for them before freeing the group.
        """
        if self._has_raised or self not in process.OPEN_TRANSPORTS:
            return None
        deadline = time.monotonic() + SECONDS_TO_FINISH
        while (unfinished := self._group_log.unfinished()) and not self._failure:
            if time.monotonic() > deadline and not self._log.wait():
                self._fail(unfinished)
            time.sleep(0.001)
        return self._failure or self._task_failure or self._self_messages.unobserved_failure()

    def _has_ended(self, task: CommTask) -> bool:
        if has_arrived := task.has_arrived():
            self._task_failure = self._task_failure or task.failure()
        return has_arrived

    def barrier(self, sync: bool) -> CommTask:
        if sync and self._unwaited:  # on `shm`, too, earlier collectives are complete by then
            self.wait_for_pending(None)
        return self._collective(calls.uniform("barrier"), None, sync, self._inner.barrier)

    def all_reduce(self, tensor: Tensor, op: ReduceOp, sync: bool) -> CommTask:
        call = calls.uniform("all_reduce", tensor.dtype, (tensor.shape,), op)
        return self._collective(call, tensor, sync, self._inner.all_reduce, tensor, op)

    def reduce(self, tensor: Tensor, root: int, op: ReduceOp, sync: bool) -> CommTask:
        call = calls.uniform("reduce", tensor.dtype, (tensor.shape,), op, ("dst", self.ranks[root]))
        return self._collective(call, tensor, sync, self._inner.reduce, tensor, root, op)

    def broadcast(self, tensor: Tensor, root: int, sync: bool) -> CommTask:
        source = "src", self.ranks[root]
        call = calls.uniform("broadcast", tensor.dtype, (tensor.shape,), None, source)
        return self._collective(call, tensor, sync, self._inner.broadcast, tensor, root)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, sync: bool) -> CommTask:
        call = calls.uniform("all_gather", tensor.dtype, calls.shapes_of(outputs))
        return self._collective(call, tensor, sync, self._inner.all_gather, outputs, tensor)

    def all_gather_single(self, output: Tensor, tensor: Tensor, sync: bool) -> CommTask:
        call = calls.uniform("all_gather", tensor.dtype, (tensor.shape,))
        return self._collective(call, tensor, sync, self._inner.all_gather_single, output, tensor)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int, sync: bool) -> CommTask:
        sides = self._only(tensor, root), calls.shapes_of(outputs)
        call = calls.pairwise("gather", tensor.dtype, self.rank, *sides, ("dst", self.ranks[root]))
        return self._collective(call, tensor, sync, self._inner.gather, outputs, tensor, root)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int, sync: bool) -> CommTask:
        sides = calls.shapes_of(inputs), self._only(output, root)
        call = calls.pairwise("scatter", output.dtype, self.rank, *sides, ("src", self.ranks[root]))
        return self._collective(call, output, sync, self._inner.scatter, output, inputs, root)

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, sync: bool
    ) -> CommTask:
        call = calls.uniform("reduce_scatter", output.dtype, calls.shapes_of(inputs), op)
        return self._collective(call, output, sync, self._inner.reduce_scatter, output, inputs, op)

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, op: ReduceOp, sync: bool
    ) -> CommTask:
        call = calls.uniform("reduce_scatter", output.dtype, (output.shape,), op)
        collective = self._inner.reduce_scatter_single
        return self._collective(call, output, sync, collective, output, tensor, op)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], sync: bool) -> CommTask:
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
    ) -> CommTask:
        call = calls.by_rows(tensor.dtype, tuple(tensor.shape)[1:], self.rank, in_rows, out_rows)
        given = output, tensor, out_rows, in_rows
        return self._collective(call, tensor, sync, self._inner.alltoall_single, *given)

    def _send(self, tensor: Tensor, peer: int, tag: int, sync: bool) -> CommTask:
        start = functools.partial(self._inner.send, tensor, peer, tag, sync)
        return self._run(*self._message(True, tensor, peer, tag), tensor, sync, start)

    def _recv(self, tensor: Tensor, peer: int | None, tag: int, sync: bool) -> CommTask:
        start = functools.partial(self._inner.recv, tensor, peer, tag, sync)
        return self._run(*self._message(False, tensor, peer, tag), tensor, sync, start)

    def start_transfers(self, transfers: Sequence[Transfer]) -> list[CommTask]:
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
    ) -> tuple[CallLog, CallSpec]:
        ends: tuple[Any, Any] = (self.rank, peer) if sending else (peer, self.rank)
        other = None if peer is None else self.ranks[peer]
        call = calls.message(sending, tensor.dtype, tensor.shape, other)
        return self._group_log.route(*ends, tag), call

    def _collective(
        self,
        call: CallSpec,
        tensor: Tensor | None,
        sync: bool,
        start: Callable[..., CommTask],
        *args: Any,
    ) -> CommTask:
        def checked_and_started() -> CommTask:
            if flag("FLAGS_check_collectives"):
                self._check_first(call)
            return start(*args, sync)

        return self._run(self._log, call, tensor, sync, checked_and_started)

    def _check_first(self, call: CallSpec) -> None:
        theirs = all_gather_objects(self._inner, (call, call_site()))
        signatures, balances = ({x.signature for x, _ in theirs}, [x.balance for x, _ in theirs])
        if len(signatures) > 1 or sum(balances):
            ranks_by_call: dict[str, list[int]] = {}
            for rank, (each, site) in zip(self.ranks, theirs, strict=True):
                ranks_by_call.setdefault(f"{each.text}   {site}", []).append(rank)
            self._log.is_compared = False  # all ranks know already, and nothing was sent
            report = disagreement(f"call {self._log.calls}", self._log.title, ranks_by_call)
            self._failure = CollectiveMismatchError(report)
            raise self._failure

    def _run(
        self,
        log: CallLog,
        call: CallSpec,
        tensor: Tensor | None,
        sync: bool,
        start: Callable[[], CommTask],
    ) -> CommTask:
        self._check_usable()
        record = log.begin(call, call_site())
        gpu = tensor.device if tensor is not None and self._inner.uses_nccl(tensor) else None
        with waiting_in(call.text) if sync else contextlib.nullcontext():
            task = self._guarded(log, record, start)

        def finish(wait: Callable[[], object]) -> None:
            self._unwaited.pop(record, None)
            with contextlib.nullcontext() if sync else waiting_in(call.text):
                self._guarded(log, record, wait)
            if gpu is not None:  # only the stream has waited, not the host
                record.is_done = torch.cuda.current_stream(gpu).record_event().query
            else:
                record.finish()

        if sync:
            finish(DONE.wait)
            return DONE
        # NCCL ends the process itself when a call fails.
        record.is_done = task.has_arrived if gpu else functools.partial(self._has_ended, task)
        if self._dropped:
            self._release_dropped()
        handle: CommTask = _CheckedTask(task, finish)
        reference = weakref.ref(handle, lambda _: self._dropped.append(record))
        message = None if log is self._log else tensor
        self._unwaited[record] = _Unwaited(task, finish, message, reference)
        return handle

    def _release_dropped(self) -> None:
        """Deliver the results of calls that nobody can wait for, and free their tensors."""
        for record in self._dropped.copy():
            if (call := self._unwaited.get(record)) is None or call.task.is_completed():
                self._dropped.remove(record)
                self._unwaited.pop(record, None)

    def _guarded(self, log: CallLog, record: CallRecord, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except BaseException as error:
            if isinstance(error, _OF_PEERS) and not self._failure:
                wait = log.wait_for(record)
                self._fail(process.explain(wait, error))
            record.finish()
            if self._failure is None or not isinstance(error, RuntimeError):
                self._has_raised |= not isinstance(error, Exception)  # Ctrl-C is one
                raise
        self._has_raised = True
        raise self._failure from None

    def _check_usable(self) -> None:
        if self._failure is None:
            return
        was_raised, self._has_raised = self._has_raised, True
        earlier = f"An earlier failure ended {self._log.title}. Destroy it and make a new one. "
        raise type(self._failure)(f"{earlier}The failure was:\n" * was_raised + str(self._failure))

    def _fail(self, error: OarlockError) -> None:
        if self._failure is None:
            self._failure = error
            self._inner.abort(error)
