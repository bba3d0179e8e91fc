"""This module has the base of all datasets, and the dataset that streams."""

import abc
import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

from oarlock.base import environment
from oarlock.base.errors import ArgumentTypeError, UnsupportedError, UsageError
from oarlock.base.mode import in_dynamic_mode
from oarlock.data import reading
from oarlock.data.batches import Batch, batch_sizes, batches_of, in_whole_batches, with_origins
from oarlock.data.columns import count_of
from oarlock.data.feed_desc import describe
from oarlock.data.layout import LineFormat
from oarlock.data.settings import DatasetSettings
from oarlock.data.slot import Slot, SlotLike
from oarlock.data.sources import FileSource
from oarlock.sparse.servers.connection import is_asynchronous


class Dataset(abc.ABC):
    """A dataset yields the examples of slot files in batches, which map each slot's name to its
    tensor.
    """

    _FEED: ClassVar[str]
    _settings = DatasetSettings()
    _files: tuple[str, ...] | None = None

    def __iter__(self) -> Iterator[Batch]:
        # A program weights its gradients by itself.
        is_averaged = in_dynamic_mode() and environment.world_size() > 1 and not is_asynchronous()
        return with_origins(self._batches(), self.slots) if is_averaged else self._batches()

    @abc.abstractmethod
    def _batches(self) -> Iterator[Batch]: ...

    @property
    def slots(self) -> tuple[Slot, ...]:
        """Return the slots of a line, in order."""
        return self._settings.use_var

    @property
    def batch_size(self) -> int:
        """Return how many examples a batch has. The last may have fewer."""
        return self._settings.batch_size

    @property
    def thread_num(self) -> int:
        """Return how many threads parse the files."""
        return self._settings.thread_num

    @property
    def filelist(self) -> list[str]:
        """Return a copy of the list of files that this rank reads."""
        return list(self._files or ())

    def init(self, **settings: Any) -> None:
        """Set `batch_size`, `thread_num`, `use_var`, `pipe_command`, `download_cmd`, `fs_name`,
        `fs_ugi` and a subclass's own settings.

        Those that are not given get their defaults.
        """
        self._change(**dict(DatasetSettings()) | settings)

    def set_filelist(self, filelist: Iterable[str | os.PathLike[str]]) -> None:
        """Set the files that this rank reads, in order. Give each rank its own."""
        if isinstance(filelist, str | bytes) or not isinstance(filelist, Iterable):
            raise ArgumentTypeError(f"set_filelist takes a list of files: try [{filelist!r}].")
        try:
            self._files = tuple(map(os.fsdecode, filelist))
        except TypeError as error:
            raise ArgumentTypeError(f"set_filelist takes the names of files: {error}.") from None

    def set_batch_size(self, batch_size: int) -> None:
        """Set how many examples a batch has."""
        self._change(batch_size=batch_size)

    def set_thread(self, thread_num: int) -> None:
        """Set how many threads parse the files. The batches are the same for any number."""
        self._change(thread_num=thread_num)

    def set_use_var(self, var_list: Sequence[SlotLike]) -> None:
        """Set the slots of a line, in order: `Slot`s, or a program's data variables."""
        self._change(use_var=var_list)

    def set_pipe_command(self, pipe_command: str) -> None:
        """Set the shell command that reads a file from its input, and prints slot lines."""
        self._change(pipe_command=pipe_command)

    def set_download_cmd(self, download_cmd: str) -> None:
        """Set the shell command that prints a remote file, given its name as an argument."""
        self._change(download_cmd=download_cmd)

    def set_hdfs_config(self, fs_name: str, fs_ugi: str) -> None:
        """Set the file system and the user with which `hdfs:` and `afs:` files are read."""
        self._change(fs_name=fs_name, fs_ugi=fs_ugi)

    def desc(self) -> str:
        """Return the settings, as the text of a `DataFeedDesc`."""
        return describe(self._FEED, self._settings)

    _desc = desc

    def _change(self, **changes: Any) -> None:
        self._settings = self._settings.changed(**changes)

    def _sources(self) -> list[FileSource]:
        if not self.slots:
            raise UsageError("The dataset has no slots. List them in init(use_var=...).")
        if self._files is None:
            raise UsageError("The dataset has no files. Call set_filelist, if only with [].")
        return [FileSource(name, self._settings) for name in self._files]


class QueueDataset(Dataset):
    """This dataset reads its files anew in each pass, in constant memory."""

    _FEED = "MultiSlotDataFeed"

    def _batches(self) -> Iterator[Batch]:
        slots, batch_size = self.slots, self.batch_size
        blocks = reading.stream(self._sources(), LineFormat(slots), self.thread_num)
        with contextlib.closing(blocks):
            for block in in_whole_batches(blocks, batch_size):
                yield from batches_of(block, slots, batch_sizes(count_of(block), batch_size))

    def local_shuffle(self) -> NoReturn:
        """Raise an error, because a stream holds no examples to shuffle.

        Use an `InMemoryDataset`.
        """
        raise UnsupportedError(
            "A QueueDataset holds no examples to shuffle. Use an InMemoryDataset, or shuffle the "
            "list of files."
        )

    def global_shuffle(self, fleet: object = None) -> NoReturn:
        """Raise an error, because a stream holds no examples to shuffle.

        Use an `InMemoryDataset`.
        """
        self.local_shuffle()
