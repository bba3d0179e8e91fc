"""This module exchanges examples between the ranks of the default group."""

import numpy as np
import torch

from oarlock.base.errors import UsageError
from oarlock.comm.api.collectives import alltoall_single
from oarlock.comm.api.objects import all_gather_object
from oarlock.comm.world import get_rank, get_world_size
from oarlock.data.columns import Examples, SlotColumn


def from_every_rank(count: int) -> list[int]:
    counts: list[int] = []
    all_gather_object(counts, count)
    return counts


def balanced(count: int, random: np.random.Generator) -> np.ndarray:
    """Return a random rank for each example, such that the ranks' counts differ by at most one."""
    before = sum(from_every_rank(count)[: get_rank()])
    return (random.permutation(count) + before) % get_world_size()


def by_key(keys: np.ndarray) -> np.ndarray:
    """Return a rank for each example, which is the same for equal keys."""
    return np.asarray(keys % np.uint64(get_world_size()), np.int64)


def exchange(examples: Examples, destinations: np.ndarray) -> None:
    """Send each example to its rank. This works in place, column by column, to save memory."""
    ragged = _ragged_anywhere(examples)
    order = destinations.argsort(kind="stable")
    counts = np.bincount(destinations, minlength=get_world_size()).tolist()
    for name in examples:
        sent = examples[name] = examples[name].take(order)
        rows = _all_to_all(sent.rows, [len(piece.rows) for piece in sent.split(counts)])
        if name in ragged:
            examples[name] = SlotColumn.of(rows, _all_to_all(sent.all_lengths(), counts))
        else:
            examples[name] = SlotColumn(rows)


def _ragged_anywhere(examples: Examples) -> set[str]:
    """Return the columns that have lengths on some rank. All ranks must have the same columns."""
    types = [f"{name}: {x.rows.dtype}{list(x.rows.shape[1:])}" for name, x in examples.items()]
    ragged = {name for name, column in examples.items() if column.lengths is not None}
    answers: list[tuple[list[str], set[str]]] = []
    all_gather_object(answers, (types, ragged))
    for rank, (theirs, their_ragged) in enumerate(answers):
        if theirs != answers[0][0]:
            raise UsageError(
                "global_shuffle needs the same slots on every rank, but rank 0 has "
                f"{answers[0][0]} and rank {rank} has {theirs}."
            )
        ragged |= their_ragged
    return ragged


def _all_to_all(rows: np.ndarray, counts: list[int]) -> np.ndarray:
    """Send the next `counts[i]` rows to rank i, and return the rows that arrive."""
    arriving = torch.empty(len(counts), dtype=torch.int64, device="cpu")
    alltoall_single(arriving, torch.tensor(counts, device="cpu"))
    received = np.empty((int(arriving.sum()), *rows.shape[1:]), rows.dtype)
    alltoall_single(torch.from_numpy(received), torch.from_numpy(rows), counts, arriving.tolist())
    return received
