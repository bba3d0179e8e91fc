"""Contestants run in turns, and are compared turn by turn.

A shared machine has fast and slow phases that last seconds. So every job stays up, asleep, and each
is given a short turn in rotation; a ratio is the median of the ratios within each rotation.
"""

import statistics
from dataclasses import dataclass

from rich import box
from rich.table import Table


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


def geometric_mean(work, peer, results, target):
    rows = ((x.ours_seconds, x.peer_seconds, x.speedup, *x.quartiles) for x in results)
    ours, theirs, speedup, *quartiles = map(statistics.geometric_mean, zip(*rows, strict=True))
    return Result(work, peer, ours, theirs, speedup, tuple(quartiles), target)


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def table_of(results):
    columns = ("Work", "oarlock", "Peer", "Peer's time", "Speed-up", "Quartiles", "Target")
    table = Table(*columns, box=box.MARKDOWN)
    for each in results:
        verdict = "met" if each.target and each.speedup >= each.target else "MISSED"
        table.add_row(
            each.work,
            duration(each.ours_seconds),
            each.peer,
            duration(each.peer_seconds),
            f"{each.speedup:.3g}x",
            "{:.3g}-{:.3g}".format(*each.quartiles),
            f"{each.target:.3g}x: {verdict}" if each.target else "",
        )
    return table
