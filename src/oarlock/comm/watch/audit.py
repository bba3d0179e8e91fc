"""Making sure that all calls so far have matched, before their results are stored for good.

The heartbeats would tell within a second or two, but never say that all is well. Here the ranks
settle on a count of calls for each ledger, and compare their hashes at that count.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from oarlock.base.beats import Tally
from oarlock.comm.watch.ledger import JOURNAL, MODULUS, Ledger

Counts: TypeAlias = dict[str, int]
Tallies: TypeAlias = dict[str, Tally]


def compared_ledgers() -> list[Ledger]:
    return [each for each in JOURNAL.ledgers() if each.is_compared and each.tally.calls]


def common_counts(everyones: Iterable[Counts]) -> Counts:
    """A call that only some members have begun has given none of them a result yet."""
    common: Counts = {}
    for counts in everyones:
        common |= {key: min(count, common.get(key, count)) for key, count in counts.items()}
    return common


def tallies_at(counts: Counts) -> Tallies:
    """This rank's, or its latest where it has made fewer calls."""
    ledgers = (each for each in compared_ledgers() if each.key in counts)
    return {x.key: tally for x in ledgers if (tally := x.tally_at(counts[x.key]))}


def differing(tallies: Mapping[int, Tallies]) -> Ledger | None:
    """A ledger of this rank's that these ranks' tallies contradict."""
    for ledger in compared_ledgers():
        theirs = [x for rank in ledger.ranks if (x := tallies.get(rank, {}).get(ledger.key))]
        own = {calls: ledger.tally_at(calls) for calls in {each.calls for each in theirs}}
        chains = {each.calls: each.chain for each in own.values() if each}
        if any(chains.get(each.calls, each.chain) != each.chain for each in theirs):
            return ledger
        is_everyone = len(theirs) == len(ledger.ranks) and len(own) == 1
        if is_everyone and sum(each.balance for each in theirs) % MODULUS:
            return ledger
    return None
