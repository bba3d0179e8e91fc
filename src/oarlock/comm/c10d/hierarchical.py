"""CPU collectives across hosts use shared memory within a host and Gloo between hosts.

Only the first rank of each host uses the network, so a sum or a broadcast crosses it once for each
host and not once for each rank.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as c10d
from torch import Tensor

from oarlock.base.errors import OarlockError
from oarlock.comm._torch import default_store, new_group_among
from oarlock.comm.c10d.transport import C10dTransport
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.shm.membership import Membership
from oarlock.comm.shm.transport import ShmTransport
from oarlock.comm.staging import Staging
from oarlock.comm.task import DONE, CommTask
from oarlock.comm.work_queue import WorkQueue

#: A sum is pipelined in pieces of this size, so that hosts work while the network does.
_PIECE_BYTES = 2**22
_HALVES = (torch.float16, torch.bfloat16)


def hierarchical_transport(
    process_group: c10d.ProcessGroup, host_of: Sequence[str], timeout: timedelta
) -> "HierarchicalTransport | None":
    """Create the transport on every member, or return None if no two members share a host."""
    ranks, by_host = c10d.get_process_group_ranks(process_group), dict[str, list[int]]()
    for position, rank in enumerate(ranks):
        by_host.setdefault(host_of[rank], []).append(position)
    if len(by_host) == len(ranks):
        return None
    hosts, name = list(by_host.values()), f"hierarchy of {process_group.group_name}"
    own, position = by_host[host_of[c10d.get_rank()]], process_group.rank()
    store = c10d.PrefixStore(f"{name}/{own[0]}", default_store())
    membership = Membership(store, own.index(position), [ranks[x] for x in own], timeout, False)
    between = None
    if position == own[0] and len(hosts) > 1:
        between = C10dTransport(new_group_among([ranks[x[0]] for x in hosts], timeout, name))
        between.barrier(sync=True)  # Gloo lets a rank go on while its peers are still connecting
    return HierarchicalTransport(
        process_group, hosts, ShmTransport(membership, is_listed=False), between
    )


class HierarchicalTransport(C10dTransport):
    """Calls that gain nothing from the hierarchy, such as all-to-all, go straight through Gloo."""

    def __init__(
        self,
        process_group: c10d.ProcessGroup,
        hosts: Sequence[Sequence[int]],
        inside: ShmTransport,
        between: C10dTransport | None,
    ) -> None:
        """`hosts` lists the group positions on each host.

        Only a host's first rank has `between`.
        """
        super().__init__(process_group)
        self._hosts, self._inside, self._between, self._queue = hosts, inside, between, WorkQueue()
        self._host_of = {x: number for number, each in enumerate(hosts) for x in each}
        self._own = hosts[self._host_of[self.rank]]
        self._order = list(itertools.chain(*hosts))

    def close(self) -> None:
        super().close()
        self._inside.close()
        if self._between:
            self._between.close()
            if c10d.is_initialized():
                with contextlib.suppress(ValueError):  # it was destroyed with the default group
                    c10d.destroy_process_group(self._between._group)

    def _queues(self) -> list[WorkQueue]:
        return [self._queue, *super()._queues()]

    def abort(self, error: OarlockError) -> None:
        self._inside.abort(error)
        super().abort(error)
        if self._between:
            self._between.abort(error)

    def barrier(self, sync: bool) -> CommTask:
        return self.all_reduce(torch.zeros(1, device="cpu"), ReduceOp.SUM, sync)

    def all_reduce(self, tensor: Tensor, op: ReduceOp, sync: bool) -> CommTask:
        return self._enqueue(sync, functools.partial(self._all_reduce, tensor, op))

    def reduce(self, tensor: Tensor, root: int, op: ReduceOp, sync: bool) -> CommTask:
        return self.all_reduce(tensor if self.rank == root else tensor.detach().clone(), op, sync)

    def broadcast(self, tensor: Tensor, root: int, sync: bool) -> CommTask:
        def job() -> None:
            if root in self._own:
                self._inside.broadcast(tensor, self._own.index(root), True)
            if self._between:
                self._between.broadcast(tensor, self._host_of[root], True)
            if root not in self._own:
                self._inside.broadcast(tensor, 0, True)

        return self._enqueue(sync, job)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, sync: bool) -> CommTask:
        return self._enqueue(sync, functools.partial(self._all_gather, outputs, tensor))

    def all_gather_single(self, output: Tensor, tensor: Tensor, sync: bool) -> CommTask:
        def job() -> None:
            rows = (stage := Staging()).update(output).detach().view(self.size, tensor.numel())
            self._all_gather(rows.unbind(), tensor)
            stage.finish()

        return self._enqueue(sync, job)

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, sync: bool
    ) -> CommTask:
        def job() -> None:
            stage, order = Staging(), self._order
            whole = _widened(torch.cat([stage.read(inputs[x]).detach().reshape(-1) for x in order]))
            shards = whole.split([sum(inputs[x].numel() for x in each) for each in self._hosts])
            shard, summing = shards[self._host_of[self.rank]], _without_average(op)
            self._inside.reduce(whole, 0, summing, True)
            if self._between:
                self._between.reduce_scatter(shard, shards, summing, True)
            pieces = shard.split([inputs[x].numel() for x in self._own])
            result = whole.new_empty(output.numel())
            self._inside.scatter(result, pieces if self._own[0] == self.rank else [], 0, True)
            stage.deliver(
                (result / self.size if op == ReduceOp.AVG else result).view(output.shape), output
            )
            stage.finish()

        return self._enqueue(sync, job)

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, op: ReduceOp, sync: bool
    ) -> CommTask:
        inputs = tensor.detach().reshape(self.size, output.numel()).unbind()
        return self.reduce_scatter(output, inputs, op, sync)

    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        stage, order = Staging(), self._order
        targets = [stage.write(outputs[x]).detach().view(-1) for x in order]
        sizes = list(map(len, targets))
        whole = stage.write_joined(targets, sizes)
        pieces = dict(zip(order, whole.split(sizes), strict=True))
        own = [pieces[x] for x in self._own] if self._own[0] == self.rank else []
        self._inside.gather(own, stage.read(tensor).detach().reshape(-1), 0, True)
        if self._between:
            shards = whole.split([sum(len(pieces[x]) for x in each) for each in self._hosts])
            self._between.all_gather(shards, shards[self._between.rank], True)
        self._inside.broadcast(whole, 0, True)
        stage.finish()

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        stage, summing = Staging(), _without_average(op)
        values = _widened(target := stage.update(tensor).detach())
        pieces, crossings = values.view(-1).split(_PIECE_BYTES // values.itemsize), []
        for piece in pieces:
            self._inside.reduce(piece, 0, summing, True)
            crossings += [
                self._between.all_reduce(piece, summing, False) if self._between else DONE
            ]
        for piece, crossing in zip(pieces, crossings, strict=True):
            crossing.wait()
            self._inside.broadcast(piece, 0, True)
        if op == ReduceOp.AVG:
            with torch.inference_mode():
                values.div_(self.size)
        if values is not target:
            stage.deliver(values, target)
        stage.finish()

    def _enqueue(self, sync: bool, job: Callable[[], None]) -> CommTask:
        if not sync:
            return self._queue.submit(job)
        with self._queue.lock:
            self._queue.drain()
            job()
        return DONE


def _widened(tensor: Tensor) -> Tensor:
    """Convert half precision to float32, so that a sum is rounded only once."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _without_average(op: ReduceOp) -> ReduceOp:
    return ReduceOp.SUM if op == ReduceOp.AVG else op
