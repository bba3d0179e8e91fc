"""This extension indexes the ids of a sparse table.

Ids and positions are contiguous int64 arrays.
"""

from numpy import ndarray

class Index:
    """An index numbers ids 0, 1, 2, ... as they are added. Only one thread may use it at a time."""

    def __len__(self) -> int: ...
    def find(self, ids: ndarray, positions: ndarray, adds: bool, /) -> None:
        """Write each id's position.

        An absent id gets -1, or the next free position if `adds` is set.
        """

    def read(self, start: int, ids: ndarray, /) -> None:
        """Write the ids that are stored from position `start` on."""

def add_rows(target: ndarray, positions: ndarray, source: ndarray, scale: float, /) -> None:
    """Compute `target[positions[i]] += scale * source[i]` on contiguous float32 rows."""

def visit_rows(table: ndarray, positions: ndarray, seen: ndarray, values: ndarray, /) -> None:
    """Copy the rows' values out, add `seen` to their shows and clicks, and reset their ages."""

def rounded_to_pages(nbytes: int, /) -> int:
    """Return the next size at which a block keeps its huge pages when realloc moves it."""

def prefer_huge_pages(block: ndarray, /) -> None:
    """Ask the system to back a large block's future pages with huge pages, if it has them."""
