"""Watchdogs find mismatched calls after the fact, without slowing the calls down.

A heartbeat has a hash of each group's calls so far, which a peer checks against its own hash at
that count. The first rank to see a difference posts its calls, and each other member then posts
where its own calls diverge from those.
"""

import json
import time
from collections.abc import Mapping
from typing import Any

from oarlock.base.heartbeat import Heartbeat
from oarlock.comm.describe import disagreement
from oarlock.comm.rendezvous import has_exited
from oarlock.comm.watch.flight_recorder import MODULUS, CallLog
from oarlock.comm.watch.heartbeat_store import HeartbeatStore

#: Larger groups compare around a ring, where some two neighbors differ if any two ranks do.
_MOST_PEERS = 8
_SECONDS_TO_ANSWER, _PAUSE = 2.0, 0.02


def peers_in(log: CallLog, rank: int) -> list[int]:
    position = log.ranks.index(rank)
    others = log.ranks[position + 1 :] + log.ranks[:position]
    return others if len(others) <= _MOST_PEERS else [others[0], others[-1]]


def agrees(log: CallLog, rank: int, heartbeats: Mapping[int, Heartbeat]) -> bool | None:
    """Return True if all calls are known to match, False if one does not, and otherwise None."""
    own, peers = log.digest, peers_in(log, rank)
    digests = (heartbeats[each].digests.get(log.key) for each in peers if each in heartbeats)
    theirs = [each for each in digests if each and each.rolling_hash]
    since = log.records(after=min((each.calls for each in theirs), default=own.calls) - 1)
    hashes = {each.number: each.rolling_hash for each in since if each.rolling_hash}
    if any(hashes.get(each.calls, each.rolling_hash) != each.rolling_hash for each in theirs):
        return False
    if len(theirs) < len(peers) or any(each.calls != own.calls for each in theirs):
        return None
    is_everyone = len(peers) + 1 == len(log.ranks)
    return not is_everyone or sum(each.balance for each in (own, *theirs)) % MODULUS == 0


def publish_mismatch(store: HeartbeatStore, log: CallLog, rank: int) -> None:
    if store.claim(f"mismatch.{log.key}"):
        records = log.records()
        calls = {each.number: (each.rolling_hash, str(each)) for each in records}
        store.put(f"mismatch.{log.key}", json.dumps({"rank": rank, "calls": calls}).encode())
        store.put("has_mismatch", log.key.encode())


def agree_on_report(store: HeartbeatStore, log: CallLog, rank: int) -> str | None:
    """Return the report of a published mismatch, or None if there is none.

    Every member calls this, and gets the same report.
    """
    if (text := store.get(f"mismatch.{log.key}")) is None:
        return None
    claim = json.loads(text)
    calls = {int(number): each for number, each in claim["calls"].items()}
    store.put(f"account.{log.key}.{rank}", json.dumps(_account(log, calls)).encode())
    accounts: dict[int, Any] = {}
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    while (report := store.get(f"report.{log.key}")) is None:
        silent = [each for each in log.ranks if each not in accounts and each != rank]
        gone = {
            x
            for x, heartbeat in store.heartbeats(silent).items()
            if heartbeat.exit_reason or has_exited(x)
        }
        is_last_look = gone.issuperset(silent) or time.monotonic() > deadline
        silent += [rank]
        found = {each: store.get(f"account.{log.key}.{each}") for each in silent}
        accounts |= {each: json.loads(text) for each, text in found.items() if text}
        if is_last_look or len(accounts) == len(log.ranks):
            store.put(f"report.{log.key}", _report(log, calls, accounts, store).encode())
        else:
            time.sleep(_PAUSE)
    return report.decode()


def _account(log: CallLog, calls: Mapping[int, Any]) -> dict[str, Any]:
    """Describe this rank's first call that differs from `calls`, or else its latest call."""
    records = log.records()
    differing = (x for x in records if x.number in calls and calls[x.number][0] != x.rolling_hash)
    first = next(differing, None)
    shown = [first] if first else records[-1:]
    own = {each.number: str(each) for each in shown}
    return {"first": first and first.number, "count": log.calls, "calls": own}


def _report(
    log: CallLog, calls: Mapping[int, Any], accounts: Mapping[int, Any], store: HeartbeatStore
) -> str:
    firsts = [each["first"] for each in accounts.values() if each["first"]]
    number, ranks_by_call = min(firsts, default=max(calls)), dict[str, list[int]]()
    for rank in log.ranks:
        if (account := accounts.get(rank)) is None:
            heartbeat = store.heartbeats([rank]).get(rank)
            words = _from_heartbeat(heartbeat, log.key, number) if heartbeat else "(did not say)"
        elif account["count"] < number:
            words = "(has not got there)"
        else:
            words = account["calls"].get(str(number)) or calls[number][1]
        ranks_by_call.setdefault(words, []).append(rank)
    which = f"call {number}" + ", or the sizes in an earlier one," * (not firsts)
    return disagreement(which, log.title, ranks_by_call)


def _from_heartbeat(heartbeat: Heartbeat, key: str, number: int) -> str:
    """Describe the call of a rank that can no longer answer, from its last heartbeat."""
    if heartbeat.calls_in(key) < number:
        return "(has not got there)"
    is_latest = heartbeat.calls_in(key) == number and len(heartbeat.digests) == 1
    return (
        heartbeat.recent[-1]
        if is_latest
        else f"(did not say; its last call was {heartbeat.recent[-1]})"
    )
