"""The id index. Ids and positions are contiguous arrays of int64."""

from numpy import ndarray

class Index:
    """Numbers ids 0, 1, 2... as they are added. One thread at a time may use it."""

    def __len__(self) -> int: ...
    def find(self, ids: ndarray, positions: ndarray, adds: bool, /) -> None:
        """Writes each id's position. One that is absent gets -1, or with `adds` the next."""

    def read(self, start: int, ids: ndarray, /) -> None:
        """Writes the ids from that position on."""

def add_rows(target: ndarray, positions: ndarray, source: ndarray, scale: float, /) -> None:
    """`target[positions[i]] += scale * source[i]`, for float32 rows that are each contiguous."""

def visit_rows(table: ndarray, positions: ndarray, seen: ndarray, values: ndarray, /) -> None:
    """Writes those rows' values, adds `seen` to their shows and clicks, and zeroes their ages."""

def rounded_to_pages(nbytes: int, /) -> int:
    """The next size at which a block keeps its huge pages when realloc moves it."""

def prefer_huge_pages(block: ndarray, /) -> None:
    """For what a large block gains from now on, where the system has them."""
