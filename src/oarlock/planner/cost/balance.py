"""Dynamic programming splits the layers into chunks that take equally long and fit in memory."""

from collections.abc import Sequence

import numpy as np

from oarlock.cluster.routes import Matrix

#: If there are more layers than this, and than four a chunk, only some may begin a chunk.
_MOST_PLACES = 512
#: Overflowing by the whole memory costs so many times as much as taking the whole time.
_OVERFLOW = 1e9


def balanced_starts(
    seconds: Matrix,
    delays: Matrix,
    held: Sequence[Matrix],
    room: float,
) -> list[int]:
    """Return each chunk's first layer, for the least sum of squared times and overflows.

    Args:
        delays: For each layer, the seconds of a message into it from another stage.
        held: For each chunk, the bytes that each layer would add to its stage.
    """
    count, chunks = len(seconds), len(held)
    places = np.unique(np.linspace(0, count, max(_MOST_PLACES, 4 * chunks)).round().astype(int))

    def between(values: Matrix) -> Matrix:
        sums = np.concatenate([[0], values.cumsum()])[places]
        return np.array(sums - sums[:, None])

    times = between(seconds) + np.append(delays, 0)[places, None]
    times = np.where(places > places[:, None], (times / seconds.sum()) ** 2, np.inf)
    scale = held[-1].sum() + 1
    totals, origins = np.where(places == 0, 0, np.inf), []
    for nbytes in held:
        costs = totals[:, None] + times
        if room < np.inf:
            costs += _OVERFLOW * (np.maximum(between(nbytes) - room, 0) / scale) ** 2
        origins.append(costs.argmin(axis=0))
        totals = costs.min(axis=0)
    starts = [len(places) - 1]
    for origin in reversed(origins):
        starts.append(origin[starts[-1]])
    return places[starts[:0:-1]].tolist()  # type: ignore[no-any-return]
