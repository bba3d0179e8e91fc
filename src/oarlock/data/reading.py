"""This module reads files with a thread for each open file, and a pool that parses their chunks."""

import atexit
import collections
import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np

from oarlock.base.errors import SlotFormatError
from oarlock.data.columns import Examples, count_of, joined, rearrange
from oarlock.data.layout import LineFormat, MalformedLineError
from oarlock.data.sources import FileSource

#: An event is a chunk that is being parsed, an error, or None at the end of the file.
_ReadEvent: TypeAlias = Future[tuple[int, Examples]] | Exception | None
_Inbox: TypeAlias = SimpleQueue[tuple["_FileReader", _ReadEvent]]


class _FileReader(threading.Thread):
    """This thread reads a few chunks of one file ahead of their consumer."""

    def __init__(
        self, index: int, source: FileSource, work: "_ParallelReader", inbox: _Inbox
    ) -> None:
        super().__init__(name=f"oarlock reads {source.name}", daemon=True)
        self.index, self.inbox, self._source, self._work = index, inbox, source, work
        self._room, self._lines = threading.Semaphore(work.chunks_ahead), 0

    def run(self) -> None:
        try:
            with contextlib.closing(self._source.chunks()) as chunks:
                for chunk in chunks:
                    parsing = self._work.parsers.submit(self._work.layout.parse, chunk)
                    self.inbox.put((self, parsing))
                    self._room.acquire()
        except Exception as error:
            self.inbox.put((self, error))
        else:
            self.inbox.put((self, None))

    def examples_of(self, parsing: Future[tuple[int, Examples]]) -> Examples:
        try:
            lines, examples = parsing.result()
        except MalformedLineError as error:
            line = self._source.line(self._lines + error.lines_before + 1)
            raise SlotFormatError(line + error.text) from None
        self._lines += lines
        self._room.release()
        return examples

    def stop(self) -> None:
        self._source.stop()
        self._room.release()


class _ParallelReader:
    def __init__(self, sources: Sequence[FileSource], layout: LineFormat, threads: int) -> None:
        self.layout = layout
        self.parsers = ThreadPoolExecutor(threads, "oarlock parses")
        # One plain file keeps all parsers busy, but a command is slower than one of them.
        has_commands = any(source.commands for source in sources)
        self._open_files = threads if has_commands else 1
        self.chunks_ahead = 4 if has_commands else threads + 1
        self._waiting = collections.deque(enumerate(sources))
        self._readers: list[_FileReader] = []

    def blocks(self, in_order: bool) -> Generator[tuple[int, Examples], None, None]:
        """Yield blocks with their files' indices.

        Without `in_order`, no file waits for those before it.
        """
        shared: _Inbox = SimpleQueue()
        atexit.register(self._stop)  # later, its threads could no longer be joined
        try:
            while self._waiting or self._readers:
                while self._waiting and len(self._readers) < self._open_files:
                    inbox: _Inbox = SimpleQueue() if in_order else shared
                    self._readers.append(_FileReader(*self._waiting.popleft(), self, inbox))
                    self._readers[-1].start()
                reader, event = self._readers[0].inbox.get()
                if isinstance(event, Exception):
                    raise event
                if event is None:
                    reader.join()
                    self._readers.remove(reader)
                else:
                    yield reader.index, reader.examples_of(event)
        finally:
            self._stop()
            atexit.unregister(self._stop)

    def _stop(self) -> None:
        self.parsers.shutdown(cancel_futures=True)  # which fails each reader's next chunk
        for reader in self._readers:
            reader.stop()
        while self._readers:
            self._readers.pop().join()


def stream(
    sources: Sequence[FileSource], layout: LineFormat, threads: int
) -> Generator[Examples, None, None]:
    """Yield blocks of examples, in order and in constant memory.

    Closing it stops threads and pipes.
    """
    with contextlib.closing(
        _ParallelReader(sources, layout, threads).blocks(in_order=True)
    ) as blocks:
        for _, block in blocks:
            yield block


def load(sources: Sequence[FileSource], layout: LineFormat, threads: int) -> Examples:
    """Return all examples, in order."""
    files: list[int] = []
    counts: list[int] = []

    def as_they_come(blocks: Iterator[tuple[int, Examples]]) -> Iterator[Examples]:
        yield layout.parse(b"")[1]  # so that there are columns even without files
        for file, block in blocks:
            files.append(file)
            counts.append(count_of(block))
            yield block

    with contextlib.closing(
        _ParallelReader(sources, layout, threads).blocks(in_order=False)
    ) as blocks:
        examples = joined(as_they_come(blocks))
    if files != sorted(files):
        rearrange(examples, np.repeat(files, counts).argsort(kind="stable"))
    return examples
