"""Contestants run in turns, and are compared turn by turn.

A shared machine has fast and slow phases that last seconds. So every job stays up, asleep, and each
is given a short turn in rotation; a ratio is the median of the ratios within each rotation.
"""

import statistics
from dataclasses import dataclass


@dataclass
class Result:
    work: str
    peer: str
    ours_seconds: float
    peer_seconds: float
    #: The peer's time over ours, with the quartiles of the same.
    speedup: float
    quartiles: tuple[float, float]
    target: float | None


def take_turns(contestants, rotations):
    """Return each contestant's seconds in each rotation. Who goes first alternates."""
    times = {name: [] for name in contestants}
    for rotation in range(rotations):
        for name in list(contestants)[:: -1 if rotation % 2 else 1]:
            times[name].append(contestants[name]())
    return times


def compare(work, ours, peer, variants, target=None):
    """`variants` are the peer's times under each of its settings. The best one counts."""
    theirs = min(variants, key=statistics.median)
    low, median, high = statistics.quantiles(
        [t / o for t, o in zip(theirs, ours, strict=True)], n=4
    )
    medians = statistics.median(ours), statistics.median(theirs)
    return Result(work, peer, *medians, median, (low, high), target)
