"""The calls that this rank has made. Transports write here, and the watchdog's thread reads."""

import collections
import time
from collections.abc import Callable, Sequence

from oarlock.base.beats import Tally, Wait
from oarlock.base.errors import OarlockError, UsageError
from oarlock.base.words import name_ranks
from oarlock.comm.calls import Call

#: A ledger that is compared must still have the call that a peer's last heartbeat has counted.
_KEPT_IF_COMPARED, _KEPT = 2**14, 16
_MOST_CLOSED = 64
MODULUS = 2**61 - 1


class Entry:
    __slots__ = ("call", "chain", "end", "is_done", "number", "site", "start")

    def __init__(self, number: int, call: Call, site: str | None) -> None:
        self.number, self.call, self.site, self.chain = number, call, site, 0
        self.start = time.monotonic()
        self.end: float | None = None
        #: For a call whose end nobody may be there to note.
        self.is_done: Callable[[], bool] | None = None

    def finish(self) -> None:
        self.end, self.is_done = self.end or time.monotonic(), None

    def is_finished(self) -> bool:
        if (is_done := self.is_done) and is_done():
            self.finish()
        return self.end is not None

    def __str__(self) -> str:
        return self.call.text + f"   {self.site}" * bool(self.site)


class Ledger:
    """The calls that all of `ranks` should make alike: a group's, or the messages of one route."""

    def __init__(self, key: str, title: str, ranks: Sequence[int], book: "Book") -> None:
        self.key, self.title, self.ranks, self.book = key, title, list(ranks), book
        self.is_compared = book.fail is not None and len(ranks) > 1
        self.calls, self._tally, self._finished = 0, Tally(0, 0, 0), 0
        self._entries = collections.deque[Entry](
            maxlen=_KEPT_IF_COMPARED if self.is_compared else _KEPT
        )

    def begin(self, call: Call, site: str | None) -> Entry:
        self.calls += 1
        self._entries.append(entry := Entry(self.calls, call, site))
        if self.is_compared:
            _, chain, balance = self._tally
            entry.chain = (chain * 1_000_003 + call.signature) % MODULUS
            self._tally = Tally(entry.number, entry.chain, (balance + call.balance) % MODULUS)
        if JOURNAL.trace is not None and self.book.is_listed:
            JOURNAL.trace.append((self, entry))
        return entry

    @property
    def tally(self) -> Tally:
        return self._tally if self.is_compared else Tally(self.calls, 0, 0)

    def tally_at(self, calls: int) -> Tally | None:
        """After that many calls at most; None if that is too long ago."""
        now = self._tally
        if calls >= now.calls:
            return now
        since = [each for each in self.entries(after=calls - 1) if each.number <= now.calls]
        if not since or since[0].number != calls:
            return None
        balance = now.balance - sum(each.call.balance for each in since[1:])
        return Tally(calls, since[0].chain, balance % MODULUS)

    def entries(self, after: int = 0) -> list[Entry]:
        """Those that it still has. Another thread may be appending, which only a copy survives."""
        kept = list(self._entries.copy())
        return kept[max(after + 1 - kept[0].number, 0) :] if kept else []

    def latest(self, count: int) -> list[Entry]:
        return [self._entries[-each] for each in range(min(count, len(self._entries)), 0, -1)]

    def wait(self) -> Wait | None:
        """For the oldest of the calls that are still under way."""
        if self.book.is_closed or self._finished == self.calls:
            return None
        for entry in self.entries(after=self._finished):
            if not entry.is_finished():
                return self.wait_for(entry)
            self._finished = entry.number
        return None

    def wait_for(self, entry: Entry) -> Wait:
        seconds = time.monotonic() - entry.start
        return Wait(self.key, self.title, self.ranks, entry.number, str(entry), seconds)


class Book:
    """A group's ledgers: one for its collectives, and one for each route of its messages."""

    def __init__(
        self,
        ranks: Sequence[int],
        fail: Callable[[OarlockError], None] | None = None,
        is_listed: bool = True,
    ) -> None:
        """Given `fail`, which ends the group from any thread, its calls are compared."""
        self.fail, self.is_listed, self.is_closed, self._ranks = fail, is_listed, False, ranks
        number = JOURNAL.number_for(ranks) if is_listed else 0
        title = f"the group of {name_ranks(ranks)}" + f" (number {number})" * (number > 1)
        self.collectives = Ledger(f"{hash(tuple(ranks)):x}.{number}", title, ranks, self)
        self.routes: dict[tuple[int | None, int, int], Ledger] = {}
        if is_listed:
            JOURNAL.add(self)

    def route(self, source: int | None, target: int, tag: int) -> Ledger:
        """Between positions in the group. A `source` of None is anyone."""
        if ledger := self.routes.get((source, target, tag)):
            return ledger
        ends = [self._ranks[each] for each in (source, target) if each is not None]
        title = "the messages" + f" from rank {ends[0]}" * (len(ends) > 1) + f" to rank {ends[-1]}"
        key = f"{self.collectives.key}.{source}.{target}.{tag}"
        ledger = self.routes[source, target, tag] = Ledger(key, title, ends, self)
        if (None, target, tag) in self.routes:  # it no longer knows how many each has sent
            for route, each in self.routes.items():
                each.is_compared &= route[1:] != (target, tag)
        return ledger

    def unfinished(self) -> UsageError | None:
        """The error for leaving the group now, if a call is still under way."""
        ledgers = (self.collectives, *self.routes.copy().values())
        if (wait := next(filter(None, map(Ledger.wait, ledgers)), None)) is None:
            return None
        return UsageError(f"This rank left before {wait.call} had finished, in {wait.title}.")

    def close(self) -> None:
        self.is_closed, self.fail = True, None


class Journal:
    """This process's books."""

    def __init__(self) -> None:
        #: The calls that have yet to go into the timeline, if there is one.
        self.trace: collections.deque[tuple[Ledger, Entry]] | None = None
        self._books: list[Book] = []
        self._counts = collections.Counter[tuple[int, ...]]()

    def number_for(self, ranks: Sequence[int]) -> int:
        """Which group of these ranks it is. Members make them in one order, and so count alike."""
        self._counts[tuple(ranks)] += 1
        return self._counts[tuple(ranks)]

    def add(self, book: Book) -> None:
        forgotten = [each for each in self._books if each.is_closed][:-_MOST_CLOSED]
        self._books = [*(each for each in self._books if each not in forgotten), book]

    def ledgers(self) -> list[Ledger]:
        return [x for book in self._books for x in (book.collectives, *book.routes.copy().values())]

    def forget(self, everything: bool = False) -> None:
        """The groups that are closed."""
        self._books = [each for each in self._books if not (each.is_closed or everything)]
        if not self._books:
            self._counts.clear()


JOURNAL = Journal()
