"""The timeline has all ranks' calls in one file of Chrome's trace format, which Perfetto opens."""

import collections
import fcntl
import json
import os
import platform
import time
from typing import Any

from oarlock.base import durable
from oarlock.base.errors import ArgumentError
from oarlock.comm.watch.flight_recorder import CallLog, CallRecord

_END = b"\n]\n"


class Timeline:
    """The file is valid JSON after every write, so the timeline of a hung job opens too."""

    def __init__(self, path: str, rank: int) -> None:
        self.pending = collections.deque[tuple[CallLog, CallRecord]]()
        self._path, self._rank, self._tracks = durable.checked_path(path), rank, dict[str, int]()
        self._epoch = time.time() - time.monotonic()
        try:
            self._append([self._naming("process_name", 0, f"rank {rank} on {platform.node()}")])
        except OSError as error:
            raise ArgumentError(f"FLAGS_timeline: cannot write {path}: {error.strerror}.") from None

    def flush(self, is_last: bool) -> None:
        events = []
        for log, record in [self.pending.popleft() for _ in range(len(self.pending))]:
            if not (record.is_finished() or is_last):
                self.pending.append((log, record))
                continue
            if log.key not in self._tracks:
                self._tracks[log.key] = track = len(self._tracks) + 1
                events.append(self._naming("thread_name", track, log.title))
            seconds = (record.end or time.monotonic()) - record.start
            events.append(
                {"ph": "X", "name": record.call.text.partition("(")[0], "pid": self._rank}
                | {"tid": self._tracks[log.key], "ts": round((self._epoch + record.start) * 1e6)}
                | {"dur": round(seconds * 1e6)}
                | {"args": {"call": record.call.text, "number": record.number, "site": record.site}}
            )
        if events:
            self._append(events)

    def _naming(self, what: str, track: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": what, "pid": self._rank, "tid": track, "args": {"name": name}}

    def _append(self, events: list[dict[str, Any]]) -> None:
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - len(_END), 0))
            if size and file.read() != _END:
                raise OSError(0, "it exists, and is not a timeline")
            file.seek(max(size - len(_END), 0))
            file.write(
                (b",\n" if size else b"[\n") + ",\n".join(map(json.dumps, events)).encode() + _END
            )
