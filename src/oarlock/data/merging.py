"""This module joins the lines that share an id into one example."""

import warnings

import numpy as np
import xxhash

from oarlock.base.words import counted
from oarlock.data.columns import Examples, SlotColumn, words_in
from oarlock.data.layout import INS_ID
from oarlock.data.slot import Slot


def id_hashes(examples: Examples) -> np.ndarray:
    """Return a hash of each line's id, which is the same in every process."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, words_in(examples[INS_ID])), np.uint64)


def merge(examples: Examples, slots: tuple[Slot, ...], size: int) -> None:
    """Merge the lines in place.

    Each slot comes from the last of an id's lines in which it is not all zeros.

    An id is dropped unless it has `size` lines, of which no two fill the same sparse slot.
    """
    ids = np.array(words_in(examples.pop(INS_ID)), np.bytes_)
    _, owners, counts = np.unique(ids, return_inverse=True, return_counts=True)
    by_id = owners.argsort(kind="stable")
    groups = by_id[counts[owners[by_id]] == size].reshape(-1, size)
    miscounted = len(counts) - len(groups)
    for slot in slots:
        if slot.is_sparse:
            groups = groups[_is_filled(examples[slot.name])[groups].sum(axis=1) < 2]
    for name in examples:
        last_filled = size - 1 - _is_filled(examples[name])[groups[:, ::-1]].argmax(axis=1)
        examples[name] = examples[name].take(groups[np.arange(len(groups)), last_filled])
    if dropped := len(counts) - len(groups):
        warnings.warn(
            f"Merging dropped {counted(dropped, 'id')} of {len(counts)}: {miscounted} without "
            f"merge_size={size} lines, and {dropped - miscounted} with a sparse slot filled twice.",
            stacklevel=4,
        )


def _is_filled(column: SlotColumn) -> np.ndarray:
    rows = np.asarray(column.rows.any(axis=tuple(range(1, column.rows.ndim))))
    return rows if column.lengths is None else np.logical_or.reduceat(rows, column.offsets()[:-1])
