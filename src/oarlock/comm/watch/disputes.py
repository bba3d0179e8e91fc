"""Finds out, beside the calls and after the fact, that ranks have made different ones.

A heartbeat has a hash of each group's calls so far, which a peer checks against its own at that
count. The first to see a difference posts its calls, and each other member says where its own part
from those.
"""

import json
import time
from collections.abc import Mapping
from typing import Any

from oarlock.base.beats import Beat
from oarlock.comm.describe import disagreement
from oarlock.comm.rendezvous import has_exited
from oarlock.comm.watch.board import Board
from oarlock.comm.watch.ledger import MODULUS, Ledger

#: Around a ring, some two neighbours differ if any two do. Sizes add up only over all members.
_MOST_PEERS = 8
_SECONDS_TO_ANSWER, _PAUSE = 2.0, 0.02


def peers_in(ledger: Ledger, rank: int) -> list[int]:
    position = ledger.ranks.index(rank)
    others = ledger.ranks[position + 1 :] + ledger.ranks[:position]
    return others if len(others) <= _MOST_PEERS else [others[0], others[-1]]


def agrees(ledger: Ledger, rank: int, beats: Mapping[int, Beat]) -> bool | None:
    """True once all its calls are known to be right, False once one is not, and None until then."""
    own, peers = ledger.tally, peers_in(ledger, rank)
    tallies = (beats[each].tallies.get(ledger.key) for each in peers if each in beats)
    theirs = [each for each in tallies if each and each.chain]
    since = ledger.entries(after=min((each.calls for each in theirs), default=own.calls) - 1)
    chains = {each.number: each.chain for each in since if each.chain}
    if any(chains.get(each.calls, each.chain) != each.chain for each in theirs):
        return False
    if len(theirs) < len(peers) or any(each.calls != own.calls for each in theirs):
        return None
    is_everyone = len(peers) + 1 == len(ledger.ranks)
    return not is_everyone or sum(each.balance for each in (own, *theirs)) % MODULUS == 0


def open_dispute(board: Board, ledger: Ledger, rank: int) -> None:
    if board.claim(f"dispute.{ledger.key}"):
        entries = ledger.entries()
        calls = {each.number: (each.chain, str(each)) for each in entries}
        board.put(f"dispute.{ledger.key}", json.dumps({"rank": rank, "calls": calls}).encode())
        board.put("disputed", ledger.key.encode())


def settle(board: Board, ledger: Ledger, rank: int) -> str | None:
    """Every member calls it, and gets the same report; None if there is no dispute."""
    if (text := board.get(f"dispute.{ledger.key}")) is None:
        return None
    claim = json.loads(text)
    calls = {int(number): each for number, each in claim["calls"].items()}
    board.put(f"account.{ledger.key}.{rank}", json.dumps(_account(ledger, calls)).encode())
    accounts: dict[int, Any] = {}
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    while (report := board.get(f"verdict.{ledger.key}")) is None:
        silent = [each for each in ledger.ranks if each not in accounts and each != rank]
        gone = {x for x, beat in board.beats(silent).items() if beat.farewell or has_exited(x)}
        is_last_look = gone.issuperset(silent) or time.monotonic() > deadline
        silent += [rank]
        found = {each: board.get(f"account.{ledger.key}.{each}") for each in silent}
        accounts |= {each: json.loads(text) for each, text in found.items() if text}
        if is_last_look or len(accounts) == len(ledger.ranks):
            board.put(f"verdict.{ledger.key}", _report(ledger, calls, accounts, board).encode())
        else:
            time.sleep(_PAUSE)
    return report.decode()


def _account(ledger: Ledger, calls: Mapping[int, Any]) -> dict[str, Any]:
    """The first of its calls that differs from these, if any does; and its latest."""
    entries = ledger.entries()
    differing = (x for x in entries if x.number in calls and calls[x.number][0] != x.chain)
    first = next(differing, None)
    shown = [first] if first else entries[-1:]
    own = {each.number: str(each) for each in shown}
    return {"first": first and first.number, "count": ledger.calls, "calls": own}


def _report(
    ledger: Ledger, calls: Mapping[int, Any], accounts: Mapping[int, Any], board: Board
) -> str:
    firsts = [each["first"] for each in accounts.values() if each["first"]]
    number, ranks_by_call = min(firsts, default=max(calls)), dict[str, list[int]]()
    for rank in ledger.ranks:
        if (account := accounts.get(rank)) is None:
            beat = board.beats([rank]).get(rank)
            words = _from_beat(beat, ledger.key, number) if beat else "(did not say)"
        elif account["count"] < number:
            words = "(has not got there)"
        else:
            words = account["calls"].get(str(number)) or calls[number][1]
        ranks_by_call.setdefault(words, []).append(rank)
    which = f"call {number}" + ", or the sizes in an earlier one," * (not firsts)
    return disagreement(which, ledger.title, ranks_by_call)


def _from_beat(beat: Beat, key: str, number: int) -> str:
    """For a rank that can no longer answer."""
    if beat.calls_in(key) < number:
        return "(has not got there)"
    is_latest = beat.calls_in(key) == number and len(beat.tallies) == 1
    return beat.recent[-1] if is_latest else f"(did not say; its last call was {beat.recent[-1]})"
