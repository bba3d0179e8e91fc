"""A stall report says which ranks wait in which call, and what has become of the others."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from oarlock.base.heartbeat import Heartbeat, PendingCall
from oarlock.base.words import counted, name_ranks
from oarlock.comm.describe import RAN_OUT

_MOST_CALLS, _MOST_STACKS = 6, 4


def missing_from(wait: PendingCall, heartbeats: Mapping[int, Heartbeat]) -> list[int]:
    return [
        x
        for x in wait.ranks
        if x not in heartbeats or heartbeats[x].calls_in(wait.key) < wait.number
    ]


def report(
    heartbeats: Mapping[int, Heartbeat],
    earlier: Mapping[int, Heartbeat],
    ended: Collection[int],
    seconds: float,
) -> str:
    """Report the calls that have waited for `seconds`. `earlier` has slightly older heartbeats."""
    waiters: dict[tuple[str, int], dict[int, PendingCall]] = defaultdict(dict)
    for rank, heartbeat in sorted(heartbeats.items()):
        for wait in (
            heartbeat.pending if rank not in ended and _has_moved(rank, heartbeats, earlier) else ()
        ):
            waiters[wait.key, wait.number][rank] = wait
    longest = sorted(waiters.values(), key=lambda x: -max(each.seconds for each in x.values()))
    lines, suspects = ["The job has stalled."], set[int]()
    for pending in longest[:_MOST_CALLS]:
        if (wait := max(pending.values(), key=lambda each: each.seconds)).seconds < seconds / 2:
            continue
        # A rank may have frozen or died inside the call, after it had arrived.
        inside = (x for x in wait.ranks if x in ended or not _has_moved(x, heartbeats, earlier))
        missing = {*missing_from(wait, heartbeats), *inside} - pending.keys()
        suspects |= missing
        lines += [
            f"Call {wait.number} of {wait.title} has waited {wait.seconds:.0f} s: {wait.call}",
            f"  Waiting: {name_ranks(pending)}",
            f"  Missing: {name_ranks(missing) if missing else 'none, so suspect the network'}",
        ]
    alike = defaultdict(list)
    for rank in sorted(suspects):
        stack = (
            tuple(heartbeats[rank].stack)
            if rank in heartbeats and not heartbeats[rank].exit_reason
            else ()
        )
        alike[_state_of(rank, heartbeats, earlier, ended), stack].append(rank)
    for number, ((outcome, stack), ranks) in enumerate(alike.items()):
        lines.append(f"{name_ranks(ranks).capitalize()}{_hosts_of(ranks, heartbeats)}: {outcome}")
        lines += [f"  {frame}" for frame in stack if number < _MOST_STACKS]
    return "\n".join(lines)


def departure(heartbeat: Heartbeat | None, key: str) -> str:
    """Describe how a rank has left."""
    if heartbeat is None or heartbeat.exit_reason is None:
        return "died"
    made = counted(heartbeat.calls_in(key), "call")
    return f"{heartbeat.exit_reason} without making that call, after {made}." + _hint(
        heartbeat.exit_reason
    )


def _hint(exit_reason: str) -> str:
    return f" {RAN_OUT}" * (not exit_reason.startswith("failed"))


def _has_moved(
    rank: int, heartbeats: Mapping[int, Heartbeat], earlier: Mapping[int, Heartbeat]
) -> bool:
    return rank in heartbeats and (
        rank not in earlier or heartbeats[rank].time != earlier[rank].time
    )


def _state_of(
    rank: int,
    heartbeats: Mapping[int, Heartbeat],
    earlier: Mapping[int, Heartbeat],
    ended: Collection[int],
) -> str:
    if (heartbeat := heartbeats.get(rank)) and heartbeat.exit_reason:
        return f"gone. It has {heartbeat.exit_reason}.{_hint(heartbeat.exit_reason)}"
    if rank in ended:
        return "dead. Last seen at:"
    if heartbeat is None:
        return "silent. It has no heartbeat: it may not have called init_parallel_env."
    if not _has_moved(rank, heartbeats, earlier):
        return "frozen. It is stopped, cut off, or in a call that holds the GIL. Last seen at:"
    if heartbeat.pending:
        return f"waiting in another call, of {heartbeat.pending[0].title}. It stands at:"
    if heartbeat.gpu_seconds:
        return "waiting for its GPU, which finishes no work. It stands at:"
    return "busy. It stands at:"


def _hosts_of(ranks: Iterable[int], heartbeats: Mapping[int, Heartbeat]) -> str:
    seen = [heartbeats[rank] for rank in ranks if rank in heartbeats]
    if len(seen) == 1:
        return f" (pid {seen[0].pid} on {seen[0].host})"
    return f" (on {', '.join(dict.fromkeys(each.host for each in seen))})" * bool(seen)
