"""The words of a stall's report: who waits in which call, and what has become of the others."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from oarlock.base.beats import Beat, Wait
from oarlock.base.words import counted, name_ranks
from oarlock.comm.describe import RAN_OUT

_MOST_CALLS, _MOST_STACKS = 6, 4


def missing_from(wait: Wait, beats: Mapping[int, Beat]) -> list[int]:
    return [x for x in wait.ranks if x not in beats or beats[x].calls_in(wait.key) < wait.number]


def report(
    beats: Mapping[int, Beat], earlier: Mapping[int, Beat], ended: Collection[int], seconds: float
) -> str:
    """Of the calls that have waited that long. `earlier` are the beats of a few seconds ago."""
    waiters: dict[tuple[str, int], dict[int, Wait]] = defaultdict(dict)
    for rank, beat in sorted(beats.items()):
        for wait in beat.waits if rank not in ended and _has_moved(rank, beats, earlier) else ():
            waiters[wait.key, wait.number][rank] = wait
    longest = sorted(waiters.values(), key=lambda x: -max(each.seconds for each in x.values()))
    lines, suspects = ["The job has stalled."], set[int]()
    for waits in longest[:_MOST_CALLS]:
        if (wait := max(waits.values(), key=lambda each: each.seconds)).seconds < seconds / 2:
            continue
        # A rank may have frozen or died inside the call, after it had arrived.
        inside = (x for x in wait.ranks if x in ended or not _has_moved(x, beats, earlier))
        missing = {*missing_from(wait, beats), *inside} - waits.keys()
        suspects |= missing
        lines += [
            f"Call {wait.number} of {wait.title} has waited {wait.seconds:.0f} s: {wait.call}",
            f"  Waiting: {name_ranks(waits)}",
            f"  Missing: {name_ranks(missing) if missing else 'none, so suspect the network'}",
        ]
    alike = defaultdict(list)
    for rank in sorted(suspects):
        stack = tuple(beats[rank].stack) if rank in beats and not beats[rank].farewell else ()
        alike[_fate(rank, beats, earlier, ended), stack].append(rank)
    for number, ((fate, stack), ranks) in enumerate(alike.items()):
        lines.append(f"{name_ranks(ranks).capitalize()}{_hosts_of(ranks, beats)}: {fate}")
        lines += [f"  {frame}" for frame in stack if number < _MOST_STACKS]
    return "\n".join(lines)


def departure(beat: Beat | None, key: str) -> str:
    """What to say of a rank that is gone."""
    if beat is None or beat.farewell is None:
        return "died"
    made = counted(beat.calls_in(key), "call")
    return f"{beat.farewell} without making that call, after {made}." + _hint(beat.farewell)


def _hint(farewell: str) -> str:
    return f" {RAN_OUT}" * (not farewell.startswith("failed"))


def _has_moved(rank: int, beats: Mapping[int, Beat], earlier: Mapping[int, Beat]) -> bool:
    return rank in beats and (rank not in earlier or beats[rank].time != earlier[rank].time)


def _fate(
    rank: int, beats: Mapping[int, Beat], earlier: Mapping[int, Beat], ended: Collection[int]
) -> str:
    if (beat := beats.get(rank)) and beat.farewell:
        return f"gone. It has {beat.farewell}.{_hint(beat.farewell)}"
    if rank in ended:
        return "dead. Last seen at:"
    if beat is None:
        return "silent. It has no heartbeat: it may not have called init_parallel_env."
    if not _has_moved(rank, beats, earlier):
        return "frozen. It is stopped, cut off, or in a call that holds the GIL. Last seen at:"
    if beat.waits:
        return f"waiting in another call, of {beat.waits[0].title}. It stands at:"
    return "busy. It stands at:"


def _hosts_of(ranks: Iterable[int], beats: Mapping[int, Beat]) -> str:
    seen = [beats[rank] for rank in ranks if rank in beats]
    if len(seen) == 1:
        return f" (pid {seen[0].pid} on {seen[0].host})"
    return f" (on {', '.join(dict.fromkeys(each.host for each in seen))})" * bool(seen)
