"""A thread that beats, compares this rank's calls with its peers', and reports what stalls."""

import contextlib
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import NoReturn

from oarlock.base import environment
from oarlock.base.beats import Beat, Tally, Wait
from oarlock.base.errors import (
    CollectiveMismatchError,
    CollectiveTimeoutError,
    OarlockError,
    RankLostError,
)
from oarlock.base.flags import flag
from oarlock.base.jobdir import JobDir, announce
from oarlock.base.words import name_ranks
from oarlock.comm.rendezvous import has_exited
from oarlock.comm.watch import audit, disputes, stalls
from oarlock.comm.watch.board import Board, StoreBoard, UnreachableError
from oarlock.comm.watch.heartbeat import current_beat
from oarlock.comm.watch.ledger import JOURNAL, Ledger
from oarlock.comm.watch.termination import before_termination
from oarlock.comm.watch.timeline import Timeline

SECONDS_BETWEEN_BEATS = 0.5
#: A rank that has not beaten in this long is frozen.
_SECONDS_TO_TELL = 3 * SECONDS_BETWEEN_BEATS
_SECONDS_FOR_FAREWELL, _PAUSE = 0.25, 0.02


class Watchdog:
    def __init__(self, board: Board, rank: int, size: int, serves_store: bool) -> None:
        self._is_terminating = False
        self._board, self._rank, self._size, self._serves_store = board, rank, size, serves_store
        self._job = JobDir.current()
        #: The first that this rank has found, or has been told of.
        self.mismatch: CollectiveMismatchError | None = None
        self._verdicts: dict[str, CollectiveMismatchError] = {}
        #: For each ledger, how many of its calls are known to agree.
        self._agreed: dict[str, int] = {}
        #: The stalls' reports so far, and the calls that they were about.
        self._reports, self._reported = 0, set[tuple[str, int]]()
        #: The audits that it has seen.
        self._audits = 0
        self._suspicion: tuple[float, dict[int, Beat]] | None = None
        self._timeline: Timeline | None = None
        self._turn, self._stopping = threading.RLock(), threading.Event()
        if path := flag("FLAGS_timeline"):
            self._timeline = Timeline(path, rank)
            JOURNAL.trace = self._timeline.pending
        self._undo = before_termination(self._last_words)
        with self._looking():
            self._beat()
        self._thread = threading.Thread(target=self._watch, name="oarlock watchdog", daemon=True)
        self._thread.start()

    def stop(self, farewell: str) -> None:
        """Of any two ranks, the later to stop compares their last calls. So nobody has to wait."""
        self._stopping.set()
        self._thread.join()
        self._undo()
        with self._looking():
            self._beat(farewell)
            deadline = time.monotonic() + _SECONDS_TO_TELL * self._serves_store
            while True:
                self._compare()
                if time.monotonic() > deadline or not self._is_anyone_left():
                    break
                time.sleep(_PAUSE)
        JOURNAL.trace = None
        with contextlib.suppress(OSError):
            if self._timeline:
                self._timeline.flush(is_last=True)
        self._board.close()

    def disown(self) -> None:
        """In a forked child, which has none of the threads."""
        self._undo()
        JOURNAL.trace = None

    def explain(self, wait: Wait, error: OarlockError) -> OarlockError:
        """Gloo tells only that a connection has closed, or that time is up."""
        with self._looking():
            self._beat()
            deadline = time.monotonic() + _SECONDS_FOR_FAREWELL
            while True:
                self._compare()
                if cause := self.mismatch or self._loss(wait, wait.ranks):
                    return cause
                if time.monotonic() > deadline:
                    late = stalls.missing_from(wait, self._board.beats(wait.ranks))
                    lacking = f", without {name_ranks(late)}" * bool(late)
                    return type(error)(f"{self._stuck_in(wait)}{lacking}. {error}")
                time.sleep(_PAUSE)
        return self.mismatch or error

    def has_cleared(self, ledger: Ledger) -> bool:
        """Whether the heartbeats of all its other members have matched all its calls."""
        is_everyone = len(disputes.peers_in(ledger, self._rank)) + 1 == len(ledger.ranks)
        return is_everyone and self._agreed.get(ledger.key) == ledger.tally.calls

    def ask(self, ranks: Collection[int], counts: audit.Counts) -> dict[int, audit.Tallies]:
        """The tallies of ranks that take no part in the audit. Their watchdogs answer for them."""
        deadline = time.monotonic() + environment.group_timeout().total_seconds()
        answers: dict[int, audit.Tallies] = {}
        try:
            with self._turn:
                number = next(
                    x for x in itertools.count(self._audits) if self._board.claim(f"audit.{x}")
                )
                self._board.put(f"audit.{number}", json.dumps([list(ranks), counts]).encode())
            while silent := [each for each in ranks if each not in answers]:
                if time.monotonic() > deadline:
                    raise CollectiveTimeoutError(_unconfirmed(silent, "did not answer in time"))
                time.sleep(_PAUSE)
                with self._turn:
                    answers |= self._answers(number, silent)
        except UnreachableError:
            raise RankLostError(_unconfirmed(ranks, "cannot be reached")) from None
        return answers

    def verdict_on(self, ledger: Ledger) -> CollectiveMismatchError | None:
        """For a ledger that an audit has found to differ. As any mismatch, it ends the group."""
        with self._looking():
            disputes.open_dispute(self._board, ledger, self._rank)
            deadline = time.monotonic() + _SECONDS_TO_TELL
            while not self.mismatch and time.monotonic() < deadline:
                time.sleep(_PAUSE)  # another member may be opening it
                self._compare()
        return self.mismatch

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """The job's folder may go before the rank does, and its store too."""
        with self._turn, contextlib.suppress(UnreachableError, OSError):
            yield

    def _watch(self) -> None:
        while not self._stopping.wait(SECONDS_BETWEEN_BEATS):
            with self._turn:
                beat = current_beat(self._rank, None)
                try:
                    self._beat(beat=beat)
                    self._compare()
                    self._look_after(beat.waits)
                    self._answer_audits()
                    self._answer_status()
                except UnreachableError:
                    self._report_alone(beat.waits)
                except OSError:
                    continue
            with contextlib.suppress(OSError):
                if self._timeline:
                    self._timeline.flush(is_last=False)

    def _beat(self, farewell: str | None = None, beat: Beat | None = None) -> None:
        content = (beat or current_beat(self._rank, farewell)).to_json()
        if self._job:
            self._job.post(self._job.beat_file(self._rank), content)
        self._board.put(f"beat.{self._rank}", content)

    def _compare(self) -> None:
        ledgers = [x for x in JOURNAL.ledgers() if x.is_compared and x.key not in self._verdicts]
        unsure = [each for each in ledgers if self._agreed.get(each.key, 0) != each.tally.calls]
        beats = self._board.beats(
            {x for each in unsure for x in disputes.peers_in(each, self._rank)}
        )
        for ledger in unsure:
            calls = ledger.tally.calls
            if (agrees := disputes.agrees(ledger, self._rank, beats)) is False:
                disputes.open_dispute(self._board, ledger, self._rank)
            elif agrees:
                self._agreed[ledger.key] = calls
        for ledger in ledgers if ledgers and self._board.get("disputed") else ():
            if report := disputes.settle(self._board, ledger, self._rank):
                self._verdicts[ledger.key] = verdict = CollectiveMismatchError(report)
                self.mismatch = self.mismatch or verdict
                if self._board.claim(f"announced.{ledger.key}"):
                    announce(report)
                if ledger.book.fail and not self._is_terminating:  # Gloo then holds its locks
                    ledger.book.fail(verdict)

    def _look_after(self, waits: list[Wait]) -> None:
        for ledger in JOURNAL.ledgers():
            wait, fail = ledger.wait(), ledger.book.fail
            is_slow = wait and wait.seconds > SECONDS_BETWEEN_BEATS
            if (
                wait
                and is_slow
                and fail
                and (loss := self._loss(wait, disputes.peers_in(ledger, self._rank)))
            ):
                fail(loss)
        patience = flag("FLAGS_stall_seconds")
        # Telling frozen from busy takes two looks, so the first is taken ahead of time.
        overdue = self._unreported(waits, patience - _SECONDS_TO_TELL)
        if self._suspicion is None:
            if overdue and self._board.claim(f"stall.{self._reports}"):
                self._suspicion = time.monotonic(), self._board.beats(range(self._size))
        elif time.monotonic() > self._suspicion[0] + _SECONDS_TO_TELL:
            earlier, self._suspicion = self._suspicion[1], None
            self._report([each for each in overdue if each.seconds > patience], earlier, patience)

    def _unreported(self, waits: list[Wait], seconds: float) -> list[Wait]:
        overdue = [each for each in waits if each.seconds > max(seconds, SECONDS_BETWEEN_BEATS)]
        while overdue and (covered := self._board.get(f"stall.{self._reports}")):
            self._reported.update((key, number) for key, number in json.loads(covered))
            self._reports += 1
        return [each for each in overdue if (each.key, each.number) not in self._reported]

    def _report(self, overdue: list[Wait], earlier: dict[int, Beat], patience: float) -> None:
        """It speaks for all ranks: one that is missing may itself be waiting for another."""
        beats = self._board.beats(range(self._size)) if overdue else {}
        waits = (wait for beat in beats.values() for wait in beat.waits)
        covered = json.dumps([*{(each.key, each.number) for each in waits}])
        self._board.put(f"stall.{self._reports}", covered.encode())
        if overdue:
            ended = set(filter(has_exited, range(self._size)))
            announce(stalls.report(beats, earlier, ended, patience))

    def _report_alone(self, waits: list[Wait]) -> None:
        for wait in (each for each in waits if each.seconds > flag("FLAGS_stall_seconds")):
            if (wait.key, wait.number) not in self._reported:
                self._reported.add((wait.key, wait.number))
                announce(
                    f"The job has stalled. {self._stuck_in(wait)}, after {wait.seconds:.0f} s. The "
                    "job's store does not answer, so whoever serves it (rank 0, or the master's "
                    "launcher) is dead, frozen or cut off."
                )

    def _loss(self, wait: Wait, peers: list[int]) -> RankLostError | None:
        """If a rank that has not made that call never will."""
        exited = set(filter(has_exited, peers))  # before their beats, which are then their last
        beats, fates = self._board.beats(peers), dict[str, list[int]]()
        for rank in peers:
            beat = beats.get(rank)
            has_left = beat and beat.farewell and beat.calls_in(wait.key) < wait.number
            if has_left or (rank in exited and not (beat and beat.farewell)):
                fates.setdefault(stalls.departure(beat, wait.key), []).append(rank)
        story = "\n".join(f"  {name_ranks(ranks)} {fate}" for fate, ranks in fates.items())
        return RankLostError(f"{self._stuck_in(wait)}:\n{story}") if fates else None

    def _stuck_in(self, wait: Wait) -> str:
        call = wait.call.partition("   ")[0]
        return f"Rank {self._rank} cannot finish {call}, call {wait.number} of {wait.title}"

    def _is_anyone_left(self) -> bool:
        beats = self._board.beats(range(self._size))
        return len(beats) < self._size or not all(each.farewell for each in beats.values())

    def _answer_audits(self) -> None:
        while request := self._board.get(f"audit.{self._audits}"):
            ranks, counts = json.loads(request)
            if self._rank in ranks:
                answer = json.dumps(audit.tallies_at(counts)).encode()
                self._board.put(f"audit.{self._audits}.{self._rank}", answer)
            self._audits += 1

    def _answers(self, number: int, ranks: list[int]) -> dict[int, audit.Tallies]:
        exited = set(filter(has_exited, ranks))  # before their beats, which are then their last
        answers = {x: beat.tallies for x, beat in self._board.beats(ranks).items() if beat.farewell}
        for rank in ranks:
            if text := self._board.get(f"audit.{number}.{rank}"):
                answers[rank] = {key: Tally(*each) for key, each in json.loads(text).items()}
        if dead := exited - answers.keys():
            raise RankLostError(_unconfirmed(dead, "died"))
        return answers

    def _answer_status(self) -> None:
        if self._job and self._job.status_request.exists():
            for rank, beat in self._board.beats(range(self._size)).items():
                if isinstance(self._board, StoreBoard):
                    self._job.post(self._job.beat_file(rank), beat.to_json())
            self._job.status_request.unlink(missing_ok=True)

    def _last_words(self) -> None:
        """If a mismatch is why the process ends, that is said, and the peers hear of it."""
        deadline, self._is_terminating = time.monotonic() + _SECONDS_TO_TELL, True
        while any(x.is_compared and x.wait() for x in JOURNAL.ledgers()) and not self.mismatch:
            with self._looking():
                self._beat()
                self._compare()
            if time.monotonic() > deadline:
                break
            time.sleep(_PAUSE)
        if self.mismatch:
            end_with(self.mismatch)


def _unconfirmed(ranks: Collection[int], fate: str) -> str:
    return f"{name_ranks(ranks).capitalize()} {fate}, so the last calls may not have matched."


def end_with(error: BaseException) -> NoReturn:
    """From where nothing can be raised."""
    sys.stdout.flush()
    print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(1)
