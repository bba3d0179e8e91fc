"""These functions word the figures that ranks report of their steps, and find a straggler."""

import statistics
from collections.abc import Callable, Iterator, Mapping

from oarlock.base.sizes import format_size
from oarlock.base.words import duration, name_ranks

Stats = Mapping[str, float]

#: The first steps include planning, which one rank does for all.
_STEPS_TO_JUDGE = 5
#: The other ranks wait for at least this share of a step more than a straggler does.
_LEAST_LAG = 0.1
_FORMATS: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_seconds": ("{} a step", duration),
    "tokens_per_second": ("{} tokens/s", "{:,.0f}".format),
    "samples_per_second": ("{} samples/s", "{:,.1f}".format),
    "utilisation": ("{} utilisation", "{:.0%}".format),
    "peak_bytes": ("{} at the peak", format_size),
    "waiting_seconds": ("{} waiting", duration),
}


def figures(stats: Stats) -> Iterator[str]:
    """Yield a line for what a rank has measured, and one for what its plan has predicted."""
    for title, prefix in ((f"Step {stats.get('step')}", ""), ("Predicted", "predicted_")):
        found = [
            template.format(written(stats[prefix + name]))
            for name, (template, written) in _FORMATS.items()
            if prefix + name in stats
        ]
        if found:
            yield f"{title}: {', '.join(found)}"


def stragglers(by_rank: Mapping[int, Stats]) -> Iterator[str]:
    """Name the ranks that most others wait for. All steps are equally long, so these wait least."""
    shares = {
        rank: each["waiting_seconds"] / each["step_seconds"]
        for rank, each in by_rank.items()
        if each.get("step", 0) >= _STEPS_TO_JUDGE and each["step_seconds"]
    }
    usual = statistics.median_high(shares.values()) if shares else 0
    if slow := {rank: each for rank, each in shares.items() if usual - each >= _LEAST_LAG}:
        yield (
            f"Straggler: {name_ranks(slow)}, waiting for {max(slow.values()):.0%} of a step, where "
            f"the others wait for {usual:.0%}."
        )
