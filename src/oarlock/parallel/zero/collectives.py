"""These functions gather and reduce many tensors that are sharded along dim 0, in few calls.

A tensor without dims cannot be sharded, so every rank holds all of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.transport import Transport
from oarlock.tensor.layout import chunk

# From here up, packing a tensor costs more than a collective of its own.
_ALONE_BYTES = 256 * 1024


def all_gather(transport: Transport, pieces: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
    """Fill each of `wholes` from the ranks' `pieces`, which may be views of them."""
    for bucket in _buckets(wholes):
        if len(bucket) == 1:
            whole = wholes[bucket[0]]
            if whole.dim():
                rows = whole.split(_rows(len(whole), transport.size))
                transport.all_gather(rows, pieces[bucket[0]], sync=True)
            continue
        sizes = list(zip(*(_numels(wholes[i].shape, transport.size) for i in bucket), strict=True))
        own = torch.cat([pieces[i].reshape(-1) for i in bucket])
        packs = [own.new_empty(sum(numels)) for numels in sizes]
        transport.all_gather(packs, own, sync=True)
        by_rank = [pack.split(numels) for pack, numels in zip(packs, sizes, strict=True)]
        for index, parts in zip(bucket, zip(*by_rank, strict=True), strict=True):
            whole = wholes[index]
            if whole.dim() and whole.is_contiguous():
                torch.cat(parts, out=whole.view(-1))
            elif whole.dim():
                whole.copy_(torch.cat(parts).view(whole.shape))


def reduce_scatter(transport: Transport, wholes: Sequence[Tensor]) -> list[Tensor]:
    """Return this rank's shard of the average of each tensor."""
    size, rank, results = transport.size, transport.rank, {}
    for bucket in _buckets(wholes):
        pieces = [_flat_pieces(wholes[index], size) for index in bucket]
        inputs = (
            pieces[0]
            if len(bucket) == 1
            else [torch.cat(each) for each in zip(*pieces, strict=True)]
        )
        own = torch.empty_like(inputs[rank])
        transport.reduce_scatter(own, inputs, ReduceOp.AVG, sync=True)
        for index, flat in zip(
            bucket, own.split([len(each[rank]) for each in pieces]), strict=True
        ):
            shape = wholes[index].shape
            results[index] = flat.view((_rows(shape[0], size)[rank], *shape[1:]) if shape else ())
    return [results[index] for index in range(len(wholes))]


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    small = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.nbytes >= _ALONE_BYTES:
            yield [index]
        else:
            small[tensor.dtype].append(index)
    yield from small.values()


@lru_cache(maxsize=4096)
def _rows(total: int, ranks: int) -> list[int]:
    return [len(chunk(range(total), ranks, rank)) for rank in range(ranks)]


@lru_cache(maxsize=4096)
def _numels(shape: tuple[int, ...], ranks: int) -> list[int]:
    if not shape:
        return [1] * ranks
    return [rows * math.prod(shape[1:]) for rows in _rows(shape[0], ranks)]


def _flat_pieces(whole: Tensor, ranks: int) -> Sequence[Tensor]:
    flat = whole.reshape(-1)
    return flat.split(_numels(whole.shape, ranks)) if whole.dim() else [flat] * ranks
