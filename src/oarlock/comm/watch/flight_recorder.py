"""The flight recorder logs this rank's calls. Transports write to it, and the watchdog reads."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from oarlock.base.errors import OarlockError, UsageError
from oarlock.base.heartbeat import CallDigest, PendingCall
from oarlock.base.words import name_ranks
from oarlock.comm.calls import CallSpec

#: A log that is compared must still hold the call that a peer's last heartbeat has counted.
_KEPT_IF_COMPARED, _KEPT = 2**14, 16
_MOST_CLOSED = 64
MODULUS = 2**61 - 1


class CallRecord:
    """A record describes one call: its spec, its call site, and when it began and ended."""

    __slots__ = ("call", "end", "is_done", "number", "rolling_hash", "site", "start")

    def __init__(self, number: int, call: CallSpec, site: str | None) -> None:
        self.number, self.call, self.site, self.rolling_hash = number, call, site, 0
        self.start = time.monotonic()
        self.end: float | None = None
        #: This polls an asynchronous call, whose end nobody else may notice.
        self.is_done: Callable[[], bool] | None = None

    def finish(self) -> None:
        self.end, self.is_done = self.end or time.monotonic(), None

    def is_finished(self) -> bool:
        if (is_done := self.is_done) and is_done():
            self.finish()
        return self.end is not None

    def __str__(self) -> str:
        return self.call.text + f"   {self.site}" * bool(self.site)


class CallLog:
    """A log holds calls that `ranks` must make alike: collectives, or one route's messages."""

    def __init__(self, key: str, title: str, ranks: Sequence[int], group_log: "GroupLog") -> None:
        self.key, self.title, self.ranks, self.group_log = key, title, list(ranks), group_log
        self.is_compared = group_log.fail is not None and len(ranks) > 1
        self.calls, self._digest, self._finished = 0, CallDigest(0, 0, 0), 0
        self._records = collections.deque[CallRecord](
            maxlen=_KEPT_IF_COMPARED if self.is_compared else _KEPT
        )

    def begin(self, call: CallSpec, site: str | None) -> CallRecord:
        self.calls += 1
        self._records.append(record := CallRecord(self.calls, call, site))
        if self.is_compared:
            _, rolling_hash, balance = self._digest
            record.rolling_hash = (rolling_hash * 1_000_003 + call.signature) % MODULUS
            self._digest = CallDigest(
                record.number, record.rolling_hash, (balance + call.balance) % MODULUS
            )
        if RECORDER.trace is not None and self.group_log.is_listed:
            RECORDER.trace.append((self, record))
        return record

    @property
    def digest(self) -> CallDigest:
        return self._digest if self.is_compared else CallDigest(self.calls, 0, 0)

    def digest_at(self, calls: int) -> CallDigest | None:
        """Return the digest after at most `calls` calls, or None if those records are gone."""
        now = self._digest
        if calls >= now.calls:
            return now
        since = [each for each in self.records(after=calls - 1) if each.number <= now.calls]
        if not since or since[0].number != calls:
            return None
        balance = now.balance - sum(each.call.balance for each in since[1:])
        return CallDigest(calls, since[0].rolling_hash, balance % MODULUS)

    def records(self, after: int = 0) -> list[CallRecord]:
        """Return the records that are still kept.

        They are copied first, because another thread may be appending.
        """
        kept = list(self._records.copy())
        return kept[max(after + 1 - kept[0].number, 0) :] if kept else []

    def latest(self, count: int) -> list[CallRecord]:
        return [self._records[-each] for each in range(min(count, len(self._records)), 0, -1)]

    def wait(self) -> PendingCall | None:
        """Return the oldest call that is still in flight, if there is one."""
        if self.group_log.is_closed or self._finished == self.calls:
            return None
        for record in self.records(after=self._finished):
            if not record.is_finished():
                return self.wait_for(record)
            self._finished = record.number
        return None

    def wait_for(self, record: CallRecord) -> PendingCall:
        seconds = time.monotonic() - record.start
        return PendingCall(self.key, self.title, self.ranks, record.number, str(record), seconds)


class GroupLog:
    """A group has one log for its collectives, and one for each route of its messages."""

    def __init__(
        self,
        ranks: Sequence[int],
        fail: Callable[[OarlockError], None] | None = None,
        is_listed: bool = True,
        log_type: type[CallLog] = CallLog,
    ) -> None:
        """The calls are compared if `fail` is given. It must end the group from any thread."""
        self.fail, self.is_listed, self.is_closed, self._ranks = fail, is_listed, False, ranks
        number = RECORDER.number_for(ranks) if is_listed else 0
        title = f"the group of {name_ranks(ranks)}" + f" (number {number})" * (number > 1)
        self.collectives = log_type(f"{hash(tuple(ranks)):x}.{number}", title, ranks, self)
        self.routes: dict[tuple[int | None, int, int], CallLog] = {}
        if is_listed:
            RECORDER.add(self)

    def route(self, source: int | None, target: int, tag: int) -> CallLog:
        """Return the log of the messages between two positions. A `source` of None means any."""
        if log := self.routes.get((source, target, tag)):
            return log
        ends = [self._ranks[each] for each in (source, target) if each is not None]
        title = "the messages" + f" from rank {ends[0]}" * (len(ends) > 1) + f" to rank {ends[-1]}"
        key = f"{self.collectives.key}.{source}.{target}.{tag}"
        log = self.routes[source, target, tag] = CallLog(key, title, ends, self)
        if (None, target, tag) in self.routes:  # the count of each sender's messages is now unknown
            for route, each in self.routes.items():
                each.is_compared &= route[1:] != (target, tag)
        return log

    def unfinished(self) -> UsageError | None:
        """Return the error for leaving the group now, if a call is still in flight."""
        logs = (self.collectives, *self.routes.copy().values())
        if (wait := next(filter(None, map(CallLog.wait, logs)), None)) is None:
            return None
        return UsageError(f"This rank left before {wait.call} had finished, in {wait.title}.")

    def close(self) -> None:
        self.is_closed, self.fail = True, None


class FlightRecorder:
    """The recorder holds the logs of all this process's groups."""

    def __init__(self) -> None:
        #: These calls have yet to be written to the timeline, if there is one.
        self.trace: collections.deque[tuple[CallLog, CallRecord]] | None = None
        self._group_logs: list[GroupLog] = []
        self._counts = collections.Counter[tuple[int, ...]]()
        #: A call may wait for so many more seconds than usual before it counts as a stall.
        self.expected_wait = 0.0

    @contextlib.contextmanager
    def expecting_wait(self, seconds: float) -> Iterator[None]:
        """Declare that a peer has work which may take so long. Its death is still noticed."""
        before, self.expected_wait = self.expected_wait, seconds
        try:
            yield
        finally:
            self.expected_wait = before

    def number_for(self, ranks: Sequence[int]) -> int:
        """Number a new group among those with the same ranks.

        Members create groups in the same order, so their numbers agree.
        """
        self._counts[tuple(ranks)] += 1
        return self._counts[tuple(ranks)]

    def add(self, group_log: GroupLog) -> None:
        forgotten = [each for each in self._group_logs if each.is_closed][:-_MOST_CLOSED]
        self._group_logs = [
            *(each for each in self._group_logs if each not in forgotten),
            group_log,
        ]

    def logs(self) -> list[CallLog]:
        return [
            x
            for group_log in self._group_logs
            for x in (group_log.collectives, *group_log.routes.copy().values())
        ]

    def forget(self, everything: bool = False) -> None:
        """Drop the logs of closed groups, or of all groups."""
        self._group_logs = [each for each in self._group_logs if not (each.is_closed or everything)]
        if not self._group_logs:
            self._counts.clear()


RECORDER = FlightRecorder()
