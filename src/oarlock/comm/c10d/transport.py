"""This transport makes Gloo and NCCL behave like `shm`.

Neither takes every dtype, uneven sizes or strided tensors. So data travels as bytes, uneven pieces
are padded or sent through all-to-all, and a reduction runs in a type that the backend has. Even
pieces that lie side by side are handed to the backend as they are.
"""

import contextlib
import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as c10d
from torch import Tensor

from oarlock.base.errors import (
    CollectiveTimeoutError,
    OarlockError,
    RankLostError,
    UnavailableError,
    UsageError,
)
from oarlock.base.words import name_ranks
from oarlock.comm._torch import all_gather_single, reduce_scatter_single
from oarlock.comm.reduce_op import REDUCTIONS, TORCH_OPS, ReduceOp
from oarlock.comm.staging import Staging, joined
from oarlock.comm.task import DONE, CommTask
from oarlock.comm.transport import Transfer, Transport
from oarlock.comm.work_queue import WorkQueue

_UNUSED_TAG = 2**31 - 1
_PATIENCE = timedelta(seconds=0.5)
_GLOO_WIDENS = {
    torch.int16: torch.int32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
_NCCL_WIDENS = {torch.int16: torch.int32}
_EXTREMES = (ReduceOp.MAX, ReduceOp.MIN)
_OVER_ROWS: dict[ReduceOp, Callable[..., Tensor]] = {
    ReduceOp.SUM: torch.sum,
    ReduceOp.AVG: torch.sum,
    ReduceOp.MAX: torch.amax,
    ReduceOp.MIN: torch.amin,
    ReduceOp.PROD: torch.prod,
}


class _WorkTask(CommTask):
    """This task wraps a c10d `Work`, and copies the results to the outputs when it is done."""

    def __init__(
        self,
        work: c10d.Work | None,
        finish: Callable[[], None],
        ranks: list[int],
        wait_for: Callable[[c10d.Work], object] = lambda work: work.wait(),
    ):
        self._work, self._wait_for = work, wait_for
        self._finish = finish
        self._ranks = ranks
        self._finished = False

    def wait(self) -> bool:
        if self._finished:
            return True
        try:
            if self._work is not None:
                self._wait_for(self._work)
        except RuntimeError as error:
            raise _typed(error, self._ranks) from None
        self._finish()
        self._finished = True
        return True

    def has_arrived(self) -> bool:
        return self._finished or self._work is None or self._work.is_completed()

    def failure(self) -> BaseException | None:
        try:
            if self._work is not None and not self._finished:
                self._wait_for(self._work)
        except RuntimeError as error:
            return _typed(error, self._ranks)
        return None

    def is_completed(self) -> bool:
        if self._finished:
            return True
        if self._work is not None and not self._work.is_completed():
            return False
        try:
            return self.wait()  # this also copies the results to the outputs
        except RuntimeError:
            return True


def _typed(error: RuntimeError, ranks: list[int]) -> RuntimeError:
    """Classify a Gloo error by its message, because Gloo has only one exception class."""
    group, words = f"the group of {name_ranks(ranks)}", str(error).lower()
    if "timed out" in words or "timeout" in words:
        return CollectiveTimeoutError(f"A call timed out in {group}: {error}")
    if "by peer" in words or "broken pipe" in words or "socket closed" in words:
        return RankLostError(f"A rank has left {group}: {error}")
    return error


def _flat(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none may have any stride, which view(dtype) refuses.
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)


def _in_rows(pieces: Sequence[Tensor], width: int) -> Tensor:
    """Return the flat pieces as one tensor, in which each is padded to `width`."""
    if all(len(piece) == width for piece in pieces):
        return _concatenated(pieces)
    rows = pieces[0].new_empty(len(pieces), width)
    for row, piece in zip(rows, pieces, strict=True):
        row[: len(piece)] = piece
        if len(piece) < width:
            row[len(piece) :].zero_()
    return rows.view(-1)


def _concatenated(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(pieces)) if (whole := joined(pieces)) is None else whole


def _needs_sort_keys(dtype: torch.dtype, op: ReduceOp) -> bool:
    """The backends' MAX and MIN may drop a NaN, where `torch.max` and `shm` return it."""
    return op in _EXTREMES and dtype.is_floating_point


def _sort_keys(values: Tensor, op: ReduceOp) -> Tensor:
    """Encode floats as integers of the same order, in which a NaN wins the given reduction."""
    is_double = values.dtype is torch.float64
    bits = values.view(torch.int64) if is_double else values.float().view(torch.int32)
    limits = torch.iinfo(bits.dtype)
    winner = limits.max if op == ReduceOp.MAX else limits.min  # both decode to a NaN
    return _flip_negatives(bits).masked_fill_(values.isnan(), winner)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Convert the bits of floats to sort keys, or back: the mapping is its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = first.data_ptr(), second.data_ptr()
    return a < b + second.nbytes and b < a + first.nbytes


def _clashes(whole: Tensor, piece: Tensor, rank: int) -> bool:
    """A collective may work in place only if `piece` is exactly this rank's part of `whole`."""
    return _overlap(whole, piece) and piece.data_ptr() != whole.data_ptr() + rank * piece.nbytes


class C10dTransport(Transport):
    """This transport runs collectives on a Gloo or NCCL process group."""

    overlaps = True

    def __init__(self, process_group: c10d.ProcessGroup) -> None:
        super().__init__(process_group.rank(), c10d.get_process_group_ranks(process_group))
        self._group, self._is_aborted = process_group, False
        backends = c10d.get_backend_config(process_group)
        self._has_nccl = "nccl" in backends
        if "cpu:" not in backends:  # the script has made an NCCL group itself
            self.control_device = torch.device("cuda", torch.cuda.current_device())
        self._transfer_queues: defaultdict[object, WorkQueue] = defaultdict(WorkQueue)

    def close(self) -> None:
        self.closed = True
        if stuck := [each for each in self._queues() if not each.background.stop(seconds=1)]:
            # A thread that stayed inside Gloo would abort the process if it woke during shutdown.
            self.abort(UsageError("The group was destroyed during that call."))
            for queue in stuck:
                queue.background.stop(seconds=1)

    def _queues(self) -> list[WorkQueue]:
        return list(self._transfer_queues.values())

    def abort(self, error: OarlockError) -> None:
        """Make every call in flight fail, on all members. Any thread may call this."""
        self._is_aborted = True
        if self._has_nccl:
            self._group.abort()
        # Gloo cannot abort, but closes all its connections when a receive times out.
        for peer in (each for each in range(self.size) if each != self.rank):
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self._group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def barrier(self, sync: bool) -> CommTask:
        if self._has_nccl:
            torch.cuda.synchronize()
        return self._start(sync, lambda: None, c10d.barrier)

    def all_reduce(self, tensor: Tensor, op: ReduceOp, sync: bool) -> CommTask:
        stage = self._stage(tensor)
        target = stage.update(tensor)
        values = self._operand(target, op)
        finish = self._reduction_finisher(stage, values, target, op)
        return self._start(sync, finish, c10d.all_reduce, values, self._op(tensor, op))

    def reduce(self, tensor: Tensor, root: int, op: ReduceOp, sync: bool) -> CommTask:
        stage = self._stage(tensor)
        finish: Callable[[], None] = stage.finish
        if self.rank == root:
            target = stage.update(tensor)
            values = self._operand(target, op)
            finish = self._reduction_finisher(stage, values, target, op)
        else:
            # Gloo leaves partial sums in the other ranks' buffers.
            values = self._operand(stage.read(tensor), op).clone()
        return self._start(
            sync, finish, c10d.reduce, values, self.ranks[root], self._op(tensor, op)
        )

    def broadcast(self, tensor: Tensor, root: int, sync: bool) -> CommTask:
        stage = self._stage(tensor)
        data = _bytes(stage.read(tensor) if self.rank == root else stage.write(tensor))
        return self._start(sync, stage.finish, c10d.broadcast, data, self.ranks[root])

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, sync: bool) -> CommTask:
        stage = self._stage(tensor)
        width = max(output.nbytes for output in outputs)
        mine = _in_rows([_bytes(stage.read(tensor))], width)
        targets = [_bytes(stage.write(output)) for output in outputs]
        return self._gather_rows(
            stage, stage.write_joined(targets, [width] * self.size), mine, sync
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, sync: bool) -> CommTask:
        stage = self._stage(tensor)
        gathered, mine = _bytes(stage.write(output)), _bytes(stage.read(tensor))
        return self._gather_rows(stage, gathered, mine, sync)

    def _gather_rows(self, stage: Staging, gathered: Tensor, mine: Tensor, sync: bool) -> CommTask:
        if _clashes(gathered, mine, self.rank):
            mine = mine.clone()
        return self._start(sync, stage.finish, all_gather_single, gathered, mine)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int, sync: bool) -> CommTask:
        nothing = [tensor.new_empty(0)] * self.size
        return self.alltoall(outputs or nothing, _only(tensor, root, nothing), sync)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int, sync: bool) -> CommTask:
        nothing = [output.new_empty(0)] * self.size
        return self.alltoall(_only(output, root, nothing), inputs or nothing, sync)

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, sync: bool
    ) -> CommTask:
        stage = self._stage(output)
        pieces = [self._operand(stage.read(tensor), op) for tensor in inputs]
        width = max(map(len, pieces))
        return self._reduce_rows(
            stage, output, _in_rows(pieces, width), len(pieces[self.rank]), op, sync
        )

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, op: ReduceOp, sync: bool
    ) -> CommTask:
        stage = self._stage(output)
        values = self._operand(stage.read(tensor), op)
        return self._reduce_rows(stage, output, values, len(values) // self.size, op, sync)

    def _reduce_rows(
        self, stage: Staging, output: Tensor, values: Tensor, length: int, op: ReduceOp, sync: bool
    ) -> CommTask:
        """Reduce-scatter `values`, which has a padded row per rank.

        `length` is this rank's size without padding.
        """
        target, width = stage.write(output), len(values) // self.size
        reduced = _flat(target)
        is_alike = (reduced.dtype, length) == (values.dtype, width)
        if not is_alike or _clashes(values, reduced, self.rank):
            reduced = values.new_empty(width)
        deliver = self._reduction_finisher(stage, reduced[:length], target, op)
        if values.is_cuda:
            given = reduced, values, self._op(output, op)
            return self._start(sync, deliver, reduce_scatter_single, *given)
        # Gloo's own reduce-scatter is an all-reduce, which sends twice as much.
        terms = torch.empty_like(values)

        def finish() -> None:
            combine = _OVER_ROWS[REDUCTIONS[output.dtype, op][1]]
            with torch.inference_mode():
                combine(terms.view(self.size, len(reduced)), 0, out=reduced)
            deliver()

        return self._start(sync, finish, c10d.all_to_all_single, terms, values)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], sync: bool) -> CommTask:
        stage = self._stage(inputs[0])
        in_sizes, out_sizes = ([each.nbytes for each in side] for side in (inputs, outputs))
        sent = _concatenated([_bytes(stage.read(tensor)) for tensor in inputs])
        received = stage.write_joined(
            [_bytes(stage.write(output)) for output in outputs], out_sizes
        )
        return self._exchange(stage, received, sent, out_sizes, in_sizes, sync)

    def alltoall_single(
        self,
        output: Tensor,
        tensor: Tensor,
        out_rows: tuple[int, ...],
        in_rows: tuple[int, ...],
        sync: bool,
    ) -> CommTask:
        stage = self._stage(tensor)
        received, sent = _bytes(stage.write(output)), _bytes(stage.read(tensor))
        row = math.prod(tensor.shape[1:]) * tensor.element_size()
        out_sizes, in_sizes = ([rows * row for rows in side] for side in (out_rows, in_rows))
        return self._exchange(stage, received, sent, out_sizes, in_sizes, sync)

    def _exchange(
        self,
        stage: Staging,
        received: Tensor,
        sent: Tensor,
        out_sizes: list[int],
        in_sizes: list[int],
        sync: bool,
    ) -> CommTask:
        given = received, sent.clone() if _overlap(received, sent) else sent, out_sizes, in_sizes
        return self._start(sync, stage.finish, c10d.all_to_all_single, *given)

    def _send(self, tensor: Tensor, peer: int, tag: int, sync: bool) -> CommTask:
        stage = self._stage(tensor)
        work = c10d.isend(_bytes(stage.read(tensor)), self.ranks[peer], self._group, tag)
        return self._follow_transfer(work, stage, tensor, ("to", peer, tag), sync)

    def _recv(self, tensor: Tensor, peer: int | None, tag: int, sync: bool) -> CommTask:
        if peer is None and self.uses_nccl(tensor):
            raise UnavailableError("NCCL cannot receive from whichever rank sends. Name the src.")
        stage = self._stage(tensor)
        source = None if peer is None else self.ranks[peer]
        work = c10d.irecv(_bytes(stage.write(tensor)), source, self._group, tag)
        return self._follow_transfer(work, stage, tensor, ("from", peer, tag), sync)

    def start_transfers(self, transfers: Sequence[Transfer]) -> list[CommTask]:
        # NCCL runs transfers one after another unless they are issued as one batch.
        batched = [self.uses_nccl(each.tensor) and each.peer != self.rank for each in transfers]
        stage, ops = Staging(on_cpu=False), []
        for (sending, tensor, peer), in_batch in zip(transfers, batched, strict=True):
            if in_batch:
                data = _bytes(stage.read(tensor) if sending else stage.write(tensor))
                call = c10d.isend if sending else c10d.irecv
                ops.append(c10d.P2POp(call, data, self.ranks[peer], self._group))
        works = c10d.batch_isend_irecv(ops) if ops else []

        def finish() -> None:
            for work in works:
                work.wait()
            stage.finish()

        batch = _WorkTask(works[-1] if works else None, finish, self.ranks)
        alone = super().start_transfers
        return [
            batch if in_batch else alone([transfer])[0]
            for transfer, in_batch in zip(transfers, batched, strict=True)
        ]

    def _follow_transfer(
        self, work: c10d.Work | None, stage: Staging, tensor: Tensor, route: object, sync: bool
    ) -> CommTask:
        task = _WorkTask(work, stage.finish, self.ranks)
        if sync:
            task.wait()
            return DONE
        if self.uses_nccl(tensor):
            return task
        if tensor.is_cuda:  # another thread will copy into it, on a stream of its own
            torch.cuda.current_stream(tensor.device).synchronize()
        # Gloo cancels a transfer that is dropped, and completes none until it is waited for.
        return self._transfer_queues[route].submit(task.synchronize)

    def _start(
        self, sync: bool, finish: Callable[[], Any], collective: Callable[..., Any], *args: Any
    ) -> CommTask:
        try:
            work = collective(*args, group=self._group, async_op=not (sync and self._has_nccl))
        except RuntimeError as error:
            raise _typed(error, self.ranks) from None
        task = _WorkTask(work, finish, self.ranks, self._wait_for_collective)
        return DONE if sync and task.wait() else task

    def _wait_for_collective(self, work: c10d.Work) -> None:
        """Wait in short steps, as Gloo may never end a call whose connection closed mid-message."""
        if self._has_nccl:  # a timeout would be fatal to NCCL
            work.wait()
            return
        while True:
            was_aborted = self._is_aborted
            try:
                work.wait(_PATIENCE)
                return
            except RuntimeError as error:
                if not str(error).startswith("Operation timed out!"):
                    raise
            if was_aborted:
                # Freeing the group would wait for that call too.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
                raise RuntimeError("The call was aborted.")

    def uses_nccl(self, tensor: Tensor) -> bool:
        return self._has_nccl and tensor.is_cuda

    def _stage(self, tensor: Tensor) -> Staging:
        # Gloo has only some collectives for GPU tensors, and those go through the host anyway.
        return Staging(on_cpu=not self.uses_nccl(tensor))

    def _operand(self, staged: Tensor, op: ReduceOp) -> Tensor:
        """Return a staged tensor's values, flattened, in a type that the backend reduces."""
        dtype, _ = REDUCTIONS[staged.dtype, op]
        widens = _NCCL_WIDENS if staged.is_cuda else _GLOO_WIDENS
        values = _flat(staged).view(dtype).to(widens.get(dtype, dtype))
        return _sort_keys(values, op) if _needs_sort_keys(dtype, op) else values

    def _op(self, tensor: Tensor, op: ReduceOp) -> Any:
        _, op = REDUCTIONS[tensor.dtype, op]
        return TORCH_OPS[ReduceOp.SUM if op == ReduceOp.AVG and not self.uses_nccl(tensor) else op]

    def _reduction_finisher(
        self, stage: Staging, reduced: Tensor, target: Tensor, op: ReduceOp
    ) -> Callable[[], None]:
        """Return a function that copies the result `reduced` to `target` and on to the output."""
        keys = reduced if _needs_sort_keys(target.dtype, op) else None
        if keys is not None:
            reduced = keys.view(torch.float64 if keys.dtype is torch.int64 else torch.float32)
        if reduced.data_ptr() != target.data_ptr():
            stage.deliver(reduced, _flat(target).view(REDUCTIONS[target.dtype, op][0]))

        def finish() -> None:
            if keys is not None:
                with torch.inference_mode():
                    keys.copy_(_flip_negatives(keys))
            if op == ReduceOp.AVG and not reduced.is_cuda:
                with torch.inference_mode():
                    reduced.div_(self.size)
            stage.finish()

        return finish


def _only(tensor: Tensor, position: int, nothing: list[Tensor]) -> list[Tensor]:
    return [*nothing[:position], tensor, *nothing[position + 1 :]]
