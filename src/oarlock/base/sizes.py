"""These functions read and write numbers of bytes as people do."""

import math
import re
import sys

from oarlock.base.errors import ArgumentError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: str | float, setting: str) -> int:
    """Return the bytes of a size. `setting` names it in the error for a bad one.

    >>> parse_size("4GiB", "limit"), parse_size("1.5 MB", "limit"), parse_size(512, "limit")
    (4294967296, 1500000, 512)
    """
    nbytes = size if type(size) in (int, float) else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        nbytes = float(match[1]) * (1024 if match[3] else 1000) ** power
    if not 1 <= nbytes <= sys.float_info.max:  # type: ignore[operator]
        raise ArgumentError(
            f'{setting} must be a number of bytes, or a size like "4GiB" or "500MB", not {size!r}.'
        )
    return int(nbytes)


def format_size(nbytes: float) -> str:
    """Write a number of bytes in binary units.

    >>> format_size(512), format_size(3 * 2**29)
    ('512 B', '1.5 GiB')
    """
    power = min(int(math.log2(max(nbytes, 1))) // 10, 4)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
