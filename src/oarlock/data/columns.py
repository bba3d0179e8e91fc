"""Examples are stored column by column."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

LENGTH = np.dtype(np.uint16)
#: This many examples are moved at once, which bounds the memory for the indices of their rows.
_STRIDE = 2**14


class SlotColumn(NamedTuple):
    """A column holds one field of many examples."""

    rows: np.ndarray
    #: Each example has this many rows, and never 0. It is None if each has one, as is common.
    lengths: np.ndarray | None = None

    @classmethod
    def of(cls, rows: np.ndarray, lengths: np.ndarray) -> "SlotColumn":
        return cls(rows, lengths if 0 < len(lengths) < len(rows) else None)

    @property
    def size(self) -> int:
        """Return the number of examples."""
        return len(self.rows if self.lengths is None else self.lengths)

    def all_lengths(self) -> np.ndarray:
        return np.ones(len(self.rows), LENGTH) if self.lengths is None else self.lengths

    def offsets(self) -> np.ndarray:
        """Return where each example's rows begin, and where the last one's end."""
        if self.lengths is None:
            return np.arange(len(self.rows) + 1)
        offsets = np.zeros(len(self.lengths) + 1, np.int64)
        self.lengths.cumsum(dtype=np.int64, out=offsets[1:])
        return offsets

    def take(self, examples: np.ndarray) -> "SlotColumn":
        if self.lengths is None:
            return SlotColumn(self.rows.take(examples, axis=0))
        starts, lengths = self.offsets(), self.lengths[examples]
        taken = SlotColumn(
            np.empty((lengths.sum(), *self.rows.shape[1:]), self.rows.dtype), lengths
        )
        firsts = range(0, len(examples), _STRIDE)
        for first, piece in zip(firsts, taken.split([_STRIDE] * len(firsts)), strict=True):
            shifts = starts[examples[first : first + _STRIDE]] - piece.offsets()[:-1]
            sources = shifts.repeat(piece.all_lengths()) + np.arange(len(piece.rows))
            self.rows.take(sources, axis=0, out=piece.rows)
        return SlotColumn.of(taken.rows, lengths)

    def split(self, sizes: Iterable[int]) -> Iterator["SlotColumn"]:
        """Yield views of that many examples each, or of as many as are left."""
        example = row = 0
        for size in sizes:
            lengths = None if self.lengths is None else self.lengths[example : example + size]
            stop = row + (size if lengths is None else int(lengths.sum()))
            yield SlotColumn(self.rows[row:stop], lengths)
            example, row = example + size, stop


def words_in(column: SlotColumn) -> list[bytes]:
    text, offsets = column.rows.tobytes(), column.offsets().tolist()
    return [text[start:stop] for start, stop in itertools.pairwise(offsets)]


#: Examples are equally long columns, by name. Names that begin with @ are not slots.
Examples: TypeAlias = dict[str, SlotColumn]


def count_of(examples: Examples) -> int:
    return next(iter(examples.values())).size


def rearrange(examples: Examples, order: np.ndarray) -> None:
    """Reorder the examples in place, so that only one column at a time is held twice."""
    for name in examples:
        examples[name] = examples[name].take(order)


class _GrowingColumn:
    """This column is built in a bytearray, which grows by remapping its pages, so nothing is held
    twice.
    """

    def __init__(self, like: SlotColumn) -> None:
        self._dtype, self._shape = like.rows.dtype, like.rows.shape[1:]
        self._rows, self._lengths, self._size = bytearray(), bytearray(), 0

    def append(self, column: SlotColumn) -> None:
        if column.lengths is not None and not self._lengths:
            self._lengths += np.ones(self._size, LENGTH).data
        if column.lengths is not None or self._lengths:
            self._lengths += column.all_lengths().data
        self._rows += column.rows.data
        self._size += column.size

    def finish(self) -> SlotColumn:
        rows = np.frombuffer(self._rows, self._dtype).reshape(-1, *self._shape)
        return SlotColumn.of(rows, np.frombuffer(self._lengths, LENGTH))


def joined(blocks: Iterable[Examples]) -> Examples:
    """Concatenate the blocks, releasing each as soon as it has been copied."""
    growing: dict[str, _GrowingColumn] = {}
    for block in blocks:
        growing = growing or {name: _GrowingColumn(column) for name, column in block.items()}
        for name, column in block.items():
            growing[name].append(column)
    return {name: column.finish() for name, column in growing.items()}
