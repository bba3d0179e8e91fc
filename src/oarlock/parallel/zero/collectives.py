"""These functions gather and reduce many tensors that are sharded along dim 0, in few calls.

A tensor without dims cannot be sharded, so every rank holds all of it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from torch import Tensor

from oarlock.comm import packing
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.task import CommTask, JointTask
from oarlock.comm.transport import Transport
from oarlock.tensor.layout import chunk

# From here up, packing a tensor costs more than a collective of its own.
_ALONE_BYTES = 256 * 1024


def all_gather(
    transport: Transport, pieces: Sequence[Tensor], wholes: Sequence[Tensor], sync: bool
) -> CommTask:
    """Fill each of `wholes` from the ranks' `pieces`, which may be views of them."""
    tasks = []
    for bucket in _buckets(wholes):
        if sharded := [index for index in bucket if wholes[index].dim()]:
            divided = [_by_rows(wholes[index], transport.size) for index in sharded]
            tasks.append(packing.all_gather(transport, [pieces[i] for i in sharded], divided, sync))
    return JointTask(tasks)


def reduce_scatter(
    transport: Transport, wholes: Sequence[Tensor], sync: bool
) -> tuple[CommTask, list[Tensor]]:
    """Return the task, and this rank's shard of the average of each tensor, which it fills."""
    tasks, shards = [], {}
    for bucket in _buckets(wholes):
        divided = [_by_rows(wholes[index], transport.size) for index in bucket]
        task, runs = packing.reduce_scatter(transport, divided, ReduceOp.AVG, sync)
        tasks.append(task)
        for index, each, run in zip(bucket, divided, runs, strict=True):
            shape = wholes[index].shape
            shards[index] = run.view((each.lengths[transport.rank], *shape[1:]) if shape else ())
    return JointTask(tasks), [shards[index] for index in range(len(wholes))]


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    small = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.nbytes >= _ALONE_BYTES:
            yield [index]
        else:
            small[tensor.dtype].append(index)
    yield from small.values()


def _by_rows(whole: Tensor, ranks: int) -> packing.DividedTensor:
    rows = whole if whole.dim() else whole.expand(ranks)
    return packing.DividedTensor(rows, 0, _rows(len(rows), ranks))


@lru_cache(maxsize=4096)
def _rows(total: int, ranks: int) -> list[int]:
    return [len(chunk(range(total), ranks, rank)) for rank in range(ranks)]
