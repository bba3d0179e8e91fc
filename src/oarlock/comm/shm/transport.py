"""This transport expresses each collective as one of the few that the C core implements."""

import atexit
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from oarlock._native import shm
from oarlock.base.errors import UsageError
from oarlock.base.sites import call_site
from oarlock.comm import calls
from oarlock.comm._torch import increment_versions
from oarlock.comm.calls import CallSpec
from oarlock.comm.reduce_op import REDUCTIONS, ReduceOp
from oarlock.comm.shm.mailbox import IN_SIGNAL_HANDLER, Mailbox
from oarlock.comm.shm.membership import Membership
from oarlock.comm.shm.repeats import (
    ChannelCall,
    Recipe,
    RepeatedCallLog,
    RepeaterParts,
    Span,
    recipe_for,
    tensors_of,
)
from oarlock.comm.shm.shared_file import SharedFile
from oarlock.comm.staging import Staging
from oarlock.comm.task import DONE, CommTask, PendingTask
from oarlock.comm.transport import SECONDS_TO_FINISH, Bucket, BucketSpec, Transport
from oarlock.comm.waits import waiting_in
from oarlock.comm.watch import process
from oarlock.comm.watch.flight_recorder import RECORDER, CallRecord, GroupLog
from oarlock.comm.work_queue import WorkQueue

# The order is that of `element_type` in reduce.h.
_ELEMENT_TYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
)
_KERNELS = {key: (_ELEMENT_TYPES.index(dtype), op.value) for key, (dtype, op) in REDUCTIONS.items()}
_NOTHING: Span = (0, 0)
_BUCKET_ALIGNMENT = 4096
_MOST_RECIPES = 1024

_barrier = shm.Channel.barrier
_all_gather = shm.Channel.all_gather
_exchange = shm.Channel.exchange
_reduce_scatter = shm.Channel.reduce_scatter
_all_reduce = shm.Channel.all_reduce
_all_reduce_mapped = shm.Channel.all_reduce_mapped


def _span(tensor: Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes


def _split_spans(tensor: Tensor, sizes: Iterable[int], unit: int) -> list[Span]:
    """Split `tensor` into consecutive spans, whose sizes are multiples of `unit` bytes."""
    address, spans = tensor.data_ptr(), []
    for size in sizes:
        spans.append((address, size * unit))
        address += size * unit
    return spans


class ShmTransport(Transport):
    """This transport uses shared memory. GPU tensors are accepted, and pass through the host."""

    is_private = True

    def __init__(self, membership: Membership, is_listed: bool = True) -> None:
        """A transport that is part of another is not listed among this process's groups."""
        super().__init__(membership.rank, membership.ranks)
        # Copying takes a core, so it overlaps with computation only if a core is idle.
        self.overlaps = membership.cores_per_rank >= torch.get_num_threads() + 1
        self._membership = membership
        self._queue = WorkQueue(shm.mark_background_thread)
        self._mailbox = Mailbox(membership)
        self._each = (1,) * self.size
        self._group_log = GroupLog(self.ranks, is_listed=is_listed, log_type=RepeatedCallLog)
        self._buckets_made = 0
        self._has_raised = False
        self._stalled_since = 0.0
        self._repeater = cast(RepeatedCallLog, self._group_log.collectives).repeater
        self._recipes: dict[bytes, Recipe | None] = {}
        self._last: ChannelCall | None = None
        self._repeater.set_parts(self._repeater_parts())
        self.call = self._repeater.call  # type: ignore[method-assign, assignment]
        atexit.register(self._close_at_exit)
        if is_listed:
            process.OPEN_TRANSPORTS.add(self)

    def close(self, how: str = "destroyed the group without making that call") -> None:
        """Give unfinished calls a few seconds, and then leave the group."""
        if self.closed:
            return
        self.closed = True
        atexit.unregister(self._close_at_exit)
        threads = (self._queue.background, self._mailbox.background)
        for thread in threads:
            thread.stop(SECONDS_TO_FINISH)
        failure = self._unobserved_failure()
        if self._membership.is_default:
            process.stop(how.removesuffix(" without making that call"))
        self._group_log.close()
        self._membership.leave(how)
        for thread in threads:
            thread.stop(SECONDS_TO_FINISH)  # a stuck thread now notices, and ends
        del self.call
        self._repeater.set_parts(None)
        self._membership.release()
        if failure:
            process.note_unobserved(failure)

    def unraised_failure(self) -> BaseException | None:
        return None if self._has_raised else self._membership.failure

    def _unobserved_failure(self) -> BaseException | None:
        if self._has_raised or self not in process.OPEN_TRANSPORTS:
            return None
        return (
            self._membership.failure
            or self._group_log.unfinished()
            or self._mailbox.never_received()
            or self._self_messages.unobserved_failure()
        )

    def wait_for_pending(self, tensor: Tensor | None) -> None:
        try:
            with self._queue.lock:
                self._queue.drain()
            if tensor is not None:
                self._mailbox.wait_for_messages_of(tensor)
            self._membership.check_usable()
        except BaseException:
            self._has_raised |= self._membership.failure is not None
            raise

    def _note_raised(self) -> None:
        self._has_raised = True

    def abort(self, error: BaseException) -> None:
        """End the group, and any call that another thread is waiting in."""
        if not self.closed:
            self._membership.fail(error)

    def _close_at_exit(self) -> None:
        self.close("exited without making that call")

    def barrier(self, sync: bool) -> CommTask:
        return self._issue(sync, Staging(), calls.uniform("barrier"), _barrier)

    def all_reduce(self, tensor: Tensor, op: ReduceOp, sync: bool) -> CommTask:
        stage, dtype = Staging(), tensor.dtype
        call = calls.uniform("all_reduce", dtype, (tensor.shape,), op)
        data = _span(stage.update(tensor))
        return self._issue(sync, stage, call, _all_reduce, *_KERNELS[dtype, op], data)

    def reduce(self, tensor: Tensor, root: int, op: ReduceOp, sync: bool) -> CommTask:
        stage, dtype = Staging(), tensor.dtype
        call = calls.uniform("reduce", dtype, (tensor.shape,), op, ("dst", self.ranks[root]))
        data = _span(stage.update(tensor) if self.rank == root else stage.read(tensor))
        inputs = self._only(data, root, _NOTHING)
        return self._issue(
            sync, stage, call, _reduce_scatter, *_KERNELS[dtype, op], inputs, inputs[self.rank]
        )

    def broadcast(self, tensor: Tensor, root: int, sync: bool) -> CommTask:
        stage = Staging()
        source = ("src", self.ranks[root])
        call = calls.uniform("broadcast", tensor.dtype, (tensor.shape,), None, source)
        mine = _span(stage.read(tensor)) if self.rank == root else _NOTHING
        theirs = _NOTHING if self.rank == root else _span(stage.write(tensor))
        return self._issue(sync, stage, call, _all_gather, mine, self._only(theirs, root, _NOTHING))

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, sync: bool) -> CommTask:
        stage = Staging()
        call = calls.uniform("all_gather", tensor.dtype, calls.shapes_of(outputs))
        theirs = [_span(stage.write(output)) for output in outputs]
        return self._issue(sync, stage, call, _all_gather, _span(stage.read(tensor)), theirs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, sync: bool) -> CommTask:
        stage = Staging()
        call = calls.uniform("all_gather", tensor.dtype, (tensor.shape,))
        theirs = _split_spans(stage.write(output), self._each, tensor.nbytes)
        return self._issue(sync, stage, call, _all_gather, _span(stage.read(tensor)), theirs)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int, sync: bool) -> CommTask:
        inputs = self._only(tensor, root, None)
        return self._exchange_pieces(
            "gather", tensor.dtype, outputs, inputs, sync, ("dst", self.ranks[root])
        )

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int, sync: bool) -> CommTask:
        outputs = self._only(output, root, None)
        return self._exchange_pieces(
            "scatter", output.dtype, outputs, inputs, sync, ("src", self.ranks[root])
        )

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], sync: bool) -> CommTask:
        return self._exchange_pieces("alltoall", inputs[0].dtype, outputs, inputs, sync)

    def _exchange_pieces(
        self,
        name: str,
        dtype: torch.dtype,
        outputs: Sequence[Tensor | None],
        inputs: Sequence[Tensor | None],
        sync: bool,
        root: calls.Root | None = None,
    ) -> CommTask:
        stage = Staging()
        outputs, inputs = outputs or [None] * self.size, inputs or [None] * self.size
        sent, expected = (
            tuple([None if each is None else each.shape for each in side])
            for side in (inputs, outputs)
        )
        call = calls.pairwise(name, dtype, self.rank, sent, expected, root)
        sends = [_NOTHING if each is None else _span(stage.read(each)) for each in inputs]
        receives = [_NOTHING if each is None else _span(stage.write(each)) for each in outputs]
        return self._issue(sync, stage, call, _exchange, sends, receives)

    def alltoall_single(
        self,
        output: Tensor,
        tensor: Tensor,
        out_rows: tuple[int, ...],
        in_rows: tuple[int, ...],
        sync: bool,
    ) -> CommTask:
        stage, row = Staging(), tuple(tensor.shape)[1:]
        call = calls.by_rows(tensor.dtype, row, self.rank, in_rows, out_rows)
        row_bytes = math.prod(row) * tensor.element_size()
        sends = _split_spans(stage.read(tensor), in_rows, row_bytes)
        receives = _split_spans(stage.write(output), out_rows, row_bytes)
        return self._issue(sync, stage, call, _exchange, sends, receives)

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, sync: bool
    ) -> CommTask:
        stage, dtype = Staging(), output.dtype
        call = calls.uniform("reduce_scatter", dtype, calls.shapes_of(inputs), op)
        pieces, own = [_span(stage.read(each)) for each in inputs], _span(stage.write(output))
        return self._issue(sync, stage, call, _reduce_scatter, *_KERNELS[dtype, op], pieces, own)

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, op: ReduceOp, sync: bool
    ) -> CommTask:
        stage, dtype = Staging(), output.dtype
        call = calls.uniform("reduce_scatter", dtype, (output.shape,), op)
        own = _span(stage.write(output))
        pieces = _split_spans(stage.read(tensor), self._each, own[1])
        return self._issue(sync, stage, call, _reduce_scatter, *_KERNELS[dtype, op], pieces, own)

    def _send(self, tensor: Tensor, peer: int, tag: int, sync: bool) -> CommTask:
        call = calls.message(True, tensor.dtype, tensor.shape, self.ranks[peer])
        record = self._group_log.route(self.rank, peer, tag).begin(call, None)
        return self._noted(record, self._mailbox.send, tensor, peer, tag, sync)

    def _recv(self, tensor: Tensor, peer: int | None, tag: int, sync: bool) -> CommTask:
        source = None if peer is None else self.ranks[peer]
        call = calls.message(False, tensor.dtype, tensor.shape, source)
        record = self._group_log.route(peer, self.rank, tag).begin(call, None)
        return self._noted(record, self._mailbox.recv, tensor, peer, tag, sync)

    def _noted(self, record: CallRecord, start: Callable[..., CommTask], *args: Any) -> CommTask:
        task = DONE
        try:
            with waiting_in(record.call.text):
                return (task := start(*args))
        except BaseException:
            self._has_raised |= self._membership.failure is not None
            raise
        finally:
            if isinstance(task, PendingTask):
                task.on_raise, task.call = self._note_raised, record.call.text
                task.future.add_done_callback(lambda _: record.finish())
            else:
                record.end = time.monotonic()

    def allocate_buckets(self, specs: Sequence[BucketSpec]) -> list[Bucket]:
        """Allocate buckets that all ranks have mapped, so that each reduces its shard in place."""
        if not specs or any(spec.device.type != "cpu" for spec in specs):
            return super().allocate_buckets(specs)
        sizes = [spec.numel * spec.dtype.itemsize for spec in specs]
        strides = [max(-(-size // _BUCKET_ALIGNMENT), 1) * _BUCKET_ALIGNMENT for size in sizes]
        memory = self._share(self.size * sum(strides))
        base = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()

        buckets, offset = [], 0
        for (numel, dtype, _), size, stride in zip(specs, sizes, strides, strict=True):
            own = torch.frombuffer(
                memory, dtype=dtype, count=max(numel, 1), offset=offset + self.rank * stride
            )[:numel]
            copies = [(base + offset + rank * stride, size) for rank in range(self.size)]
            self._buckets_made += 1
            name = f"all_reduce of gradient bucket {self._buckets_made}"
            buckets.append(Bucket(own, partial(self._all_reduce_bucket, name, own, copies)))
            offset += self.size * stride
        return buckets

    def _share(self, size: int) -> Any:
        self._issue(True, Staging(), calls.uniform(f"allocate {size} shared bytes"), _barrier)
        created = SharedFile.create(size) if self.rank == 0 else None
        address = torch.tensor(created.address if created else [0, 0], device="cpu")
        self.broadcast(address, 0, sync=True)
        shared = created or SharedFile.open(address.tolist())
        try:
            self.barrier(sync=True)  # rank 0 must hold the file until all have opened it
            return shared.map()
        finally:
            shared.close()

    def _all_reduce_bucket(
        self, name: str, own: Tensor, copies: list[Span], op: ReduceOp, sync: bool
    ) -> CommTask:
        stage = Staging()
        stage.read(own)  # this keeps the mapping alive while the call runs
        call = calls.uniform(name, own.dtype, (own.shape,), op)
        return self._issue(sync, stage, call, _all_reduce_mapped, *_KERNELS[own.dtype, op], copies)

    def _only(self, item: Any, position: int, filler: Any) -> list[Any]:
        items = [filler] * self.size
        items[position] = item
        return items

    def _issue(
        self,
        sync: bool,
        stage: Staging,
        call: CallSpec,
        collective: Callable[..., bool],
        *args: Any,
    ) -> CommTask:
        queue = self._queue
        try:
            if not sync:
                self._membership.check_usable()
                task = queue.submit(partial(self._run, stage, call, collective, args, call_site()))
                task.on_raise, task.call = self._note_raised, call.text
                return task
            with waiting_in(call.text), queue.lock:
                if queue.queued:
                    queue.drain()
                self._run(stage, call, collective, args, None)
        except BaseException:
            self._has_raised |= self._membership.failure is not None
            raise
        return DONE

    def _run(
        self,
        stage: Staging,
        call: CallSpec,
        collective: Callable[..., bool],
        args: tuple[Any, ...],
        site: str | None,
    ) -> None:
        membership = self._membership
        if membership.failure:
            membership.check_usable()
        if self._repeater.current:
            raise UsageError(IN_SIGNAL_HANDLER.format(call.text))
        record = self._group_log.collectives.begin(call, site)
        self._repeater.current, self._last = call, ChannelCall(call, collective, args)
        try:
            if not collective(membership.channel, self._on_stall, *call[1:], *args):
                self._on_mismatch(site)
        except BaseException as error:
            membership.fail(error)
            raise
        finally:
            del self._repeater.current
            record.end = time.monotonic()
        stage.finish()

    def _on_stall(self, naps: int) -> None:
        if naps == 0:
            self._stalled_since = time.monotonic()
        waited = time.monotonic() - self._stalled_since
        self._membership.check_awaited(self._membership.late, self._repeater.current.text, waited)

    def _on_mismatch(self, site: str | None = None) -> NoReturn:
        # A blocking call is still on the stack, so its call site is looked up only now.
        number, text = self._repeater.calls, self._repeater.current.text
        raise self._membership.disagreement(number, text, site or call_site())

    def _on_failed_repeat(self, error: BaseException) -> None:
        self._membership.fail(error)
        self._has_raised = True

    def _learn(
        self, key: bytes, function: Callable[..., CommTask], sync: bool, *arguments: Any
    ) -> CommTask:
        """Make a blocking call, and keep its recipe."""
        outputs, inputs = map(tensors_of, arguments[:2])
        with self._queue.lock:
            number = self._repeater.calls + 1
            result = function(self, sync, *arguments)
            made = self._last
            # A timeline needs the record of every call, and the core keeps only the last few.
            if made and self._repeater.calls == number and RECORDER.trace is None:
                if len(self._recipes) == _MOST_RECIPES:
                    self._recipes.clear()
                has_filled_a_list = len(tensors_of(arguments[0])) > len(outputs)
                recipe = None if has_filled_a_list else recipe_for(made, outputs, inputs, result)
                self._recipes[key] = recipe
        return result

    def _repeater_parts(self) -> RepeaterParts:
        return RepeaterParts(
            self._membership.channel,
            self,
            self._recipes,
            self._learn,
            Tensor,
            Parameter,
            ReduceOp,
            increment_versions,
            self._queue.lock.acquire,
            self._queue.lock.release,
            self._queue.queued,
            self._membership,
            self._on_stall,
            self._on_mismatch,
            self._on_failed_repeat,
        )
