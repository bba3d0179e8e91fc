"""This module manages the log folder and the launcher's own messages."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oarlock.base.errors import ArgumentError
from oarlock.base.words import printable, printable_lines

log = logging.getLogger("oarlock.run")


class LogSink:
    """A sink drops output once a write has failed, so that a full disk does not end a job."""

    def __init__(self, logs: "Logs", name: str, descriptor: int | None) -> None:
        self._logs, self._name, self._descriptor = logs, name, descriptor

    def write(self, data: bytes) -> None:
        try:
            while data and self._descriptor is not None:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._descriptor = None
            self._logs.note_loss(self._name, error)


@dataclass
class Logs:
    """This class opens the log files of a job on one host."""

    folder: Path
    job_id: str
    level: str
    overwrite: bool
    _has_lost_output: bool = False

    def path_of(self, name: str) -> str:
        """Return a log's path, escaped for a message."""
        return printable(str(self.folder / name))

    @contextlib.contextmanager
    def open(self, name: str, is_first_start: bool = True) -> Iterator[LogSink]:
        mode = "wb" if self.overwrite and is_first_start else "ab"
        with contextlib.ExitStack() as files:
            descriptor = None
            try:
                descriptor = files.enter_context((self.folder / name).open(mode, 0)).fileno()
            except OSError as error:
                self.note_loss(self.path_of(name), error)
            yield LogSink(self, self.path_of(name), descriptor)

    def note_loss(self, name: str, error: OSError) -> None:
        """Warn that output is lost. It warns only once, because a full disk fails all files."""
        if not self._has_lost_output:
            self._has_lost_output = True
            log.warning("Cannot write to %s: %s. The job goes on.", name, error.strerror)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Show and log the launcher's messages within this context.

        A full disk is refused first.
        """
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(buffering=0, dir=self.folder) as probe:
                probe.write(b"\n")
        except OSError as error:
            raise ArgumentError(
                f"Cannot write logs in {self.path_of('')}: {error.strerror}. "
                "Choose another --log_dir."
            ) from None
        console = logging.StreamHandler()
        console.setFormatter(_Escaping("oarlock: %(message)s"))
        log.setLevel(self.level)
        log.handlers, log.propagate = [console], False
        with self.open(f"{self.job_id}.log") as file:
            log.addHandler(handler := _SinkHandler(file))
            try:
                yield
            finally:
                log.removeHandler(handler)


class _Escaping(logging.Formatter):
    """This formatter escapes control characters in names, and in what ranks have printed."""

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


class _SinkHandler(logging.Handler):
    """This handler writes log records to a sink."""

    def __init__(self, sink: LogSink) -> None:
        super().__init__()
        self._sink = sink
        self.setFormatter(_Escaping("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self._sink.write(f"{self.format(record)}\n".encode())
