"""These are the operators that the partitioner adds: collectives, and a few local helpers.

A collective takes either one tensor, which it sends without a copy, or a bucket of small ones.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from oarlock.comm import packing
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.transport import Transport
from oarlock.spmd.placement import Split

#: A tensor above this fraction of a bucket is sent alone, since packing it would cost more than it
#: saves.
UNBUCKETED_FRACTION = 1 / 4

Steps: TypeAlias = Iterator[Any]
"""A collective yields its task once it has started, and its results after the task's `wait`."""


def _collective(steps: Callable[..., Steps]) -> Callable[..., Any]:
    """The decorated function returns its results or, with `sync=False`, a handle for `wait`."""

    @functools.wraps(steps)
    def run(sync: bool = True, **arguments: Any) -> Any:
        remaining = steps(sync=sync, **arguments)
        started = next(remaining), remaining
        return wait(started) if sync else started

    return run


def wait(started: tuple[Any, Steps]) -> list[Tensor]:
    task, remaining = started
    task.wait()
    return next(remaining)  # type: ignore[no-any-return]


@_collective
def all_reduce(
    group: Transport, tensors: Sequence[Tensor], sync: bool, in_place: bool = False
) -> Steps:
    if len(tensors) == 1:
        total = tensors[0] if in_place else tensors[0].clone(memory_format=torch.contiguous_format)
        yield group.all_reduce(total, ReduceOp.SUM, sync)
        yield [total]
    else:
        bucket = torch.cat([each.reshape(-1) for each in tensors])
        yield group.all_reduce(bucket, ReduceOp.SUM, sync)
        runs = bucket.split_with_sizes([each.numel() for each in tensors])
        yield [run.view(each.shape) for run, each in zip(runs, tensors, strict=True)]


@_collective
def all_gather(
    group: Transport,
    tensors: Sequence[Tensor],
    splits: Sequence[Split],
    sync: bool,
    into: Sequence[Tensor] = (),
) -> Steps:
    wholes = into or [
        x.new_empty(split.shape(x.shape, None)) for x, split in zip(tensors, splits, strict=True)
    ]
    yield packing.all_gather(group, tensors, _divided(wholes, splits), sync)
    yield wholes


@_collective
def reduce_scatter(
    group: Transport, tensors: Sequence[Tensor], splits: Sequence[Split], sync: bool
) -> Steps:
    task, runs = packing.reduce_scatter(group, _divided(tensors, splits), ReduceOp.SUM, sync)
    yield task
    shapes = (split.shape(x.shape, group.rank) for x, split in zip(tensors, splits, strict=True))
    yield [run.view(shape) for run, shape in zip(runs, shapes, strict=True)]


@_collective
def all_to_all(
    group: Transport,
    tensors: Sequence[Tensor],
    splits: Sequence[Split],
    joins: Sequence[Split],
    sync: bool,
) -> Steps:
    """Each tensor is divided by its split, and what arrives is put together by its join."""
    results = []
    for tensor, split, join in zip(tensors, splits, joins, strict=True):
        results.append(tensor.new_empty(join.shape(split.shape(tensor.shape, group.rank), None)))
    yield packing.all_to_all(group, _divided(results, joins), _divided(tensors, splits), sync)
    yield results


COLLECTIVES = {each.__name__: each for each in (all_reduce, all_gather, reduce_scatter, all_to_all)}


def gather_after_update() -> None:
    """This node stands for the all-gather of the optimizer's step, which follows the program."""


def take(whole: Tensor, split: Split, peer: int) -> Tensor:
    """Return a copy of that peer's piece, so that the whole can be freed."""
    piece = split.pieces(whole)[peer].clone(memory_format=torch.contiguous_format)
    return piece.flatten(split.dim, split.dim + 1)


def _divided(wholes: Sequence[Tensor], splits: Sequence[Split]) -> list[packing.DividedTensor]:
    return [
        packing.DividedTensor(split.grouped(whole), split.dim + 1, split.lengths)
        for whole, split in zip(wholes, splits, strict=True)
    ]
