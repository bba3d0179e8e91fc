"""This extension fills a rank's shard with its elements of a draw. `philox.h` defines the values.

Each function writes `count` elements at `address`. A window is a period, a start and a length.
"""

from collections.abc import Sequence
from typing import TypeAlias

_Windows: TypeAlias = Sequence[tuple[int, int, int]]

def words(address: int, count: int, seed: int, draw: int, windows: _Windows, /) -> None:
    """Write the generator's 32-bit words as they are."""

def uniform(address: int, count: int, seed: int, draw: int, windows: _Windows, /) -> None:
    """Write float32 numbers that lie strictly between 0 and 1."""

def mask(
    address: int,
    count: int,
    seed: int,
    draw: int,
    windows: _Windows,
    threshold: int,
    pattern: int,
    itemsize: int,
    /,
) -> None:
    """Write the bits of `pattern` with chance `threshold / 2**31`, and otherwise zeros."""

def select_kernels(name: str, /) -> bool:
    """Use the "portable", "avx2" or "avx512" code, or return False if this processor cannot."""
