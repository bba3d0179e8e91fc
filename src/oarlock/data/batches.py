"""This module splits examples into batches of tensors."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from oarlock.data.columns import Examples, count_of, joined
from oarlock.data.slot import Slot
from oarlock.parallel.weighting import provenance
from oarlock.parallel.weighting.origins import Origin, UnevenBatches
from oarlock.sparse.lod import LoDTensor

Batch: TypeAlias = dict[str, Tensor | LoDTensor]


def batches_of(examples: Examples, slots: Sequence[Slot], sizes: Sequence[int]) -> Iterator[Batch]:
    """Yield batches of those sizes. Each is a copy, which its user may change."""
    columns = [(slot.name, slot.is_sparse, examples[slot.name].split(sizes)) for slot in slots]
    for size in sizes:
        batch: Batch = {}
        one_row_each = (np.arange(size + 1),)
        for name, is_sparse, pieces in columns:
            piece = next(pieces)
            batch[name] = rows = torch.from_numpy(piece.rows.copy())
            if is_sparse:
                levels = one_row_each if piece.lengths is None else (piece.offsets(),)
                batch[name] = LoDTensor(rows, levels)
        yield batch


def with_origins(batches: Iterator[Batch], slots: Sequence[Slot]) -> Iterator[Batch]:
    """Yield the same batches, marked with their sizes, by which the ranks' gradients are
    weighted.
    """
    epoch = UnevenBatches()
    with contextlib.closing(batches):  # type: ignore[type-var]
        for batch in batches:
            first = batch[slots[0].name]
            size = len(first.levels[0]) - 1 if isinstance(first, LoDTensor) else len(first)
            yield provenance.as_local_batch(batch, Origin(size, is_in_step=False), epoch)


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """
    >>> batch_sizes(7, 3)
    [3, 3, 1]
    """
    whole, rest = divmod(count, batch_size)
    return [batch_size] * whole + [rest] * (rest > 0)


def in_whole_batches(blocks: Iterable[Examples], batch_size: int) -> Iterator[Examples]:
    """Yield the same examples in blocks that divide into whole batches.

    Only the last block may not.
    """
    waiting: list[Examples] = []
    count = 0
    for block in blocks:
        waiting.append(block)
        if (count := count + count_of(block)) >= batch_size:
            sizes = count - count % batch_size, (count := count % batch_size)
            halves = {name: column.split(sizes) for name, column in joined(waiting).items()}
            whole, rest = ({name: next(each) for name, each in halves.items()} for _ in sizes)
            waiting = [rest]
            yield whole
    if count:
        yield joined(waiting)
