"""A page view is the adverts that one search has shown, which their log keys identify."""

import re
from collections.abc import Iterable

import numpy as np
import xxhash

from oarlock.data.columns import SlotColumn

#: Its groups are the channel, the advert's place on the page, and the search's id.
LOG_KEY_FORM = re.compile(rb".{11}([0-9a-f]{3})([0-9a-f]{2})([0-9a-f]{16})", re.IGNORECASE)
_RANKED_CHANNELS = (222, 223)
_TOP_RANKS = 3


def decoded(log_keys: Iterable[re.Match[bytes]]) -> SlotColumn:
    """Return each search's id, and each advert's rank: from 1, or 0 if it is not among the top
    ones.
    """
    numbers: list[int] = []
    for key in log_keys:
        rank = int(key[2], 16)
        is_ranked = int(key[1], 16) in _RANKED_CHANNELS and rank <= _TOP_RANKS
        numbers += int(key[3], 16), rank * is_ranked
    return SlotColumn(np.array(numbers, np.uint64).view(np.int64).reshape(-1, 2))


def search_hashes(keys: SlotColumn) -> np.ndarray:
    """Hash the searches' ids, which often share their low bits and would otherwise all go to one
    rank.
    """
    hashes = (xxhash.xxh3_64_intdigest(each.tobytes()) for each in keys.rows[:, 0])
    return np.fromiter(hashes, np.uint64)


def shuffled_together(keys: SlotColumn, random: np.random.Generator) -> np.ndarray:
    """Return a random order of the searches, in which each one's examples are neighbours."""
    searches, owners = np.unique(keys.rows[:, 0], return_inverse=True)
    return random.permutation(len(searches))[owners].argsort(kind="stable")


def sizes(keys: SlotColumn) -> np.ndarray:
    """Return how many examples each run of one search has."""
    ids = keys.rows[:, 0]
    ends = np.flatnonzero(np.append(ids[1:] != ids[:-1], len(ids) > 0)) + 1
    return np.diff(ends, prepend=0)


def rank_offsets(keys: SlotColumn, sizes: np.ndarray) -> np.ndarray:
    """Return, for each example of a batch, its rank, and then the rank and the row of each top
    advert of its page view.

    What is absent is -1, and so is all of an unranked example's row.

    >>> rank_offsets(SlotColumn(np.array([[7, 2], [7, 0], [7, 1]])), np.array([3])).tolist()
    [[2, 1, 2, 2, 0, -1, -1], [-1, -1, -1, -1, -1, -1, -1], [1, 1, 2, 2, 0, -1, -1]]
    """
    (rows,) = keys.rows[:, 1].nonzero()
    ranks, views = keys.rows[rows, 1], np.arange(len(sizes)).repeat(sizes)[rows]
    tops = np.full((len(sizes), _TOP_RANKS, 2), -1)
    tops[views, ranks - 1] = np.column_stack([ranks, rows])
    offsets = np.full((keys.size, 1 + 2 * _TOP_RANKS), -1, np.int32)
    offsets[rows] = np.column_stack([ranks, tops[views].reshape(-1, 2 * _TOP_RANKS)])
    return offsets
