"""This module chooses which sizes of a batch are symbolic, and matches batches against that."""

import itertools

from oarlock.graph.sizes import Size, Sizes
from oarlock.runtime.step.call import Shapes


class ShapeHistory:
    """A size is a symbol once it has varied. Those that have always been equal share one.

    >>> history = ShapeHistory()
    >>> history.note(((4, 9), (4, 9), (4,)))
    >>> history.note(((4, 6), (4, 6), (4,)))
    >>> history.generalised(((4, 6), (4, 6), (4,)))
    ((4, n0), (4, n0), (4,))
    """

    def __init__(self) -> None:
        self._dims: list[int] | None = None
        self._sizes: list[int | str] = []

    def note(self, shapes: Shapes) -> None:
        dims, sizes = [*map(len, shapes)], [*itertools.chain(*shapes)]
        symbols: dict[tuple[int | str, int], str] = {}
        pairs = zip(self._sizes if dims == self._dims else sizes, sizes, strict=True)
        self._dims, self._sizes = (
            dims,
            [
                old if old == new else symbols.setdefault((old, new), f"n{len(symbols)}")
                for old, new in pairs
            ],
        )

    def generalised(self, shapes: Shapes) -> Shapes:
        """Put symbols into noted shapes. PyTorch treats sizes 0 and 1 apart, so they stay fixed."""
        known = iter(self._sizes)

        def one(size: int) -> int:
            name = next(known)
            return Size.opaque(name, size) if isinstance(name, str) and size > 1 else size

        return tuple(tuple(map(one, each)) for each in shapes)


def sizes_in(shapes: Shapes, pattern: Shapes) -> Sizes | None:
    """Return the values of the pattern's symbols, or None if no values give those shapes."""
    sizes: dict[str, int] = {}
    for size, wanted in zip(itertools.chain(*shapes), itertools.chain(*pattern), strict=True):
        if isinstance(wanted, Size):
            if size < 2 or sizes.setdefault(repr(wanted), size) != size:
                return None
        elif size != wanted:
            return None
    return sizes
