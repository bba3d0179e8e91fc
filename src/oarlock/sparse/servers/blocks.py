"""This module splits dense parameters into blocks, and assigns those to the servers, as Paddle
does.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

MIN_BLOCK_SIZE = 8192


class DenseBlock(NamedTuple):
    name: str
    parameter: str
    #: These are its rows along axis 0. None means the whole parameter.
    rows: range | None
    server: int = -1


class Dispatcher:
    def __init__(self, pserver_endpoints: Sequence[Any]) -> None:
        self._endpoints = pserver_endpoints
        self.reset()

    @property
    def eps(self) -> Sequence[Any]:
        """Return the endpoints."""
        return self._endpoints

    def reset(self) -> None:
        """Begin again with the first endpoint."""
        self._turns = itertools.cycle(self._endpoints)


class RoundRobin(Dispatcher):
    """This dispatcher assigns variables in rotation, and goes on in the next call where
    it stopped.
    """

    def dispatch(self, varlist: Iterable[Any]) -> list[Any]:
        """Return an endpoint for each variable."""
        return [next(self._turns) for _ in varlist]


class HashName(Dispatcher):
    """This dispatcher assigns variables by a hash of their names, which is the same in every
    process.
    """

    def dispatch(self, varlist: Iterable[Any]) -> list[Any]:
        """Return an endpoint for each variable."""
        names = (each.name() if callable(each.name) else each.name for each in varlist)
        hashes = (xxhash.xxh3_64_intdigest(name.encode()) for name in names)
        return [self.eps[each % len(self.eps)] for each in hashes]


def blocks_of(
    shapes: Mapping[str, Sequence[int]],
    servers: Sequence[Any],
    split_method: Any = RoundRobin,
    min_block_size: float = MIN_BLOCK_SIZE,
) -> list[DenseBlock]:
    """
    >>> [(x.name, x.rows, x.server) for x in blocks_of({"w": (5, 4000), "b": (9,)}, "xyz")]
    [('w.block0', range(0, 3), 0), ('w.block1', range(3, 5), 1), ('b', None, 2)]
    """
    blocks = []
    for name, shape in shapes.items():
        count = min(len(servers), int(math.prod(shape) // min_block_size))
        if count < 2 or shape[0] == 1:
            blocks.append(DenseBlock(name, name, None))
            continue
        size = -(-shape[0] // count)
        runs = (range(shape[0])[start : start + size] for start in range(0, shape[0], size))
        blocks += [DenseBlock(f"{name}.block{i}", name, rows) for i, rows in enumerate(runs)]
    by_server = zip(blocks, split_method(servers).dispatch(blocks), strict=True)
    return [block._replace(server=servers.index(endpoint)) for block, endpoint in by_server]
