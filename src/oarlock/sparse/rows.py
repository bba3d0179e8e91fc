"""This module stores rows by id, in memory that grows without being copied."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock._native import ids as native
from oarlock.sparse.ids import IdIndex, add_rows

#: A row begins with its shows, its clicks, and the shrinks since it was last trained on.
COUNTS, AGE = 3, 2
CPU = torch.device("cpu")
_MOST_SPARE_BYTES = 16 * 2**20
_ROWS_MOVED_AT_ONCE = 2**16


class RowBatch(NamedTuple):
    """This holds some rows of a table, on the CPU. Ids that wait to be admitted have counts but no
    values.
    """

    ids: Tensor
    #: Each row has the counts, and then the values.
    rows: Tensor
    state: Tensor

    def at(self, places: Tensor) -> "RowBatch":
        return RowBatch(*(each[places] for each in self))


class Matrix:
    """A matrix can grow. No view of `tensor` may outlive a `resize`, which can move its memory."""

    @torch.inference_mode(False)  # or nothing could change it outside that mode
    def __init__(self, width: int, device: torch.device, rows: int = 0) -> None:
        self._block = np.zeros(0, np.float32)
        self.tensor = torch.zeros(0, width, dtype=torch.float32, device=device)
        self.width = width
        self.reserve(rows)

    def reserve(self, rows: int) -> None:
        if rows > len(self.tensor):
            self.resize(rows + min(rows // 2, _MOST_SPARE_BYTES // (4 * self.width or 1)))

    @torch.inference_mode(False)
    def resize(self, rows: int) -> None:
        """Change the number of rows. New rows are zeros."""
        if self.tensor.is_cpu:
            block, used = self._block, rows * self.width
            # This is realloc, which remaps the pages of a large block instead of copying them.
            block.resize(native.rounded_to_pages(4 * used) // 4, refcheck=False)
            native.prefer_huge_pages(block)
            block[used:] = 0  # what a shrink has left there
            self.tensor = torch.from_numpy(block[:used].reshape(rows, self.width))
        else:
            self.tensor = torch.nn.functional.pad(self.tensor, (0, 0, 0, rows - len(self.tensor)))

    def gather(self, positions: Tensor) -> Tensor:
        return self.tensor.index_select(0, positions.to(self.tensor.device))

    def scatter(self, positions: Tensor, rows: Tensor) -> None:
        if self.tensor.is_cpu:
            self.tensor.numpy()[positions.numpy()] = rows.numpy()
        else:
            self.tensor[positions] = rows.to(self.tensor.device)


class Rows:
    def __init__(self, width: int, device: torch.device = CPU) -> None:
        self.index, self.device = IdIndex(), device
        self.matrix, self.state = Matrix(COUNTS + width, device), Matrix(0, device)

    def __len__(self) -> int:
        return len(self.index)

    def add(self, ids: Tensor) -> Tensor:
        """Add the ids, and return their positions. A new id's row is zeros."""
        for each in (self.matrix, self.state):  # first, so that no id is ever without a row
            each.reserve(len(self) + len(ids))
        return self.index.find(ids, adds=True)

    def visit(self, positions: Tensor, seen: Tensor | None) -> Tensor:
        """Return the rows' values.

        With `seen`, also add to their shows and clicks, and reset their age.
        """
        if seen is None:
            return self.matrix.gather(positions)[:, COUNTS:]
        if (table := self.matrix.tensor).is_cpu:
            values = table.new_empty(len(positions), self.matrix.width - COUNTS)
            native.visit_rows(*(x.contiguous().numpy() for x in (table, positions, seen, values)))
            return values
        add_rows(table[:, :AGE], positions, seen)
        table[positions, AGE] = 0
        return self.visit(positions, None)

    def keep_state(self, width: int) -> None:
        """Make room for optimizer state.

        Another kind of optimizer starts afresh, and one without state changes nothing.
        """
        if width not in (0, self.state.width):
            self.state = Matrix(width, self.device, len(self))

    def part_with(self, ids: Tensor) -> RowBatch:
        """Return the rows of those ids that are here."""
        is_here = (positions := self.index.find(ids)) >= 0
        columns = (each.gather(positions[is_here]).cpu() for each in (self.matrix, self.state))
        return RowBatch(ids[is_here], *columns)

    def whole(self) -> RowBatch:
        return self.part_with(self.index.ids())

    def put(self, part: RowBatch) -> None:
        self.matrix.scatter(positions := self.add(part.ids), part.rows)
        self.put_state(positions, part.state)

    def put_state(self, positions: Tensor, state: Tensor) -> None:
        if width := state.shape[1]:
            self.keep_state(width)
            self.state.scatter(positions, state)

    def keep(self, is_kept: Tensor) -> None:
        """Keep only the marked rows.

        This closes the gaps in place, and frees the rest of the memory.
        """
        kept = is_kept.cpu().nonzero()[:, 0]
        (index := IdIndex()).find(self.index.ids()[kept], adds=True)
        for matrix in (self.matrix, self.state):
            for start in range(0, len(kept), _ROWS_MOVED_AT_ONCE):
                moved = matrix.gather(kept[start : start + _ROWS_MOVED_AT_ONCE])
                matrix.tensor[start : start + len(moved)] = moved
            matrix.resize(len(kept))
        self.index = index
