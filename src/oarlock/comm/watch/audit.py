"""An audit confirms that all calls so far have matched, before their results are saved.

Heartbeats reveal a mismatch within a second or two, but never confirm that there is none. In an
audit, the ranks agree on a count of calls for each log, and compare their hashes at that count.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from oarlock.base.heartbeat import CallDigest
from oarlock.comm.watch.flight_recorder import MODULUS, RECORDER, CallLog

Counts: TypeAlias = dict[str, int]
Digests: TypeAlias = dict[str, CallDigest]


def compared_logs() -> list[CallLog]:
    return [each for each in RECORDER.logs() if each.is_compared and each.digest.calls]


def common_counts(counts_by_rank: Iterable[Counts]) -> Counts:
    """Return each log's smallest count.

    A call that only some members have begun has given none of them a result yet.
    """
    common: Counts = {}
    for counts in counts_by_rank:
        common |= {key: min(count, common.get(key, count)) for key, count in counts.items()}
    return common


def digests_at(counts: Counts) -> Digests:
    """Return this rank's digests at these counts, or its latest if it has made fewer calls."""
    logs = (each for each in compared_logs() if each.key in counts)
    return {x.key: digest for x in logs if (digest := x.digest_at(counts[x.key]))}


def differing(digests: Mapping[int, Digests]) -> CallLog | None:
    """Return a log of this rank's that the given ranks' digests contradict, if there is one."""
    for log in compared_logs():
        theirs = [x for rank in log.ranks if (x := digests.get(rank, {}).get(log.key))]
        own = {calls: log.digest_at(calls) for calls in {each.calls for each in theirs}}
        hashes = {each.calls: each.rolling_hash for each in own.values() if each}
        if any(hashes.get(each.calls, each.rolling_hash) != each.rolling_hash for each in theirs):
            return log
        is_everyone = len(theirs) == len(log.ranks) and len(own) == 1
        if is_everyone and sum(each.balance for each in theirs) % MODULUS:
            return log
    return None
