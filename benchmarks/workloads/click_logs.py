"""This module writes slot files of Criteo's shape. It needs only NumPy, which Paddle also has."""

from pathlib import Path

import numpy as np

FLOATS, ID_SLOTS = 13, 26
#: Ids are from 1 to one less than this, as in Paddle's own model of these logs.
ID_LIMIT = 1_000_001
#: The binary size of a line's values: an int64 label, float32s and int64 ids.
VALUE_BYTES = 8 + 4 * FLOATS + 8 * ID_SLOTS

_LINE = f"1 %d {FLOATS}" + " %.6f" * FLOATS + " 1 %d" * ID_SLOTS + "\n"
_BLOCK = 10_000


def write(folder, lines, files=2, seed=0):
    """Write files that have `lines` lines together, and return their names."""
    random = np.random.default_rng(seed)
    paths = [Path(folder, f"part-{index}.txt") for index in range(files)]
    for index, path in enumerate(paths):
        share = len(range(index, lines, files))
        with path.open("w") as file:
            for first in range(0, share, _BLOCK):
                rows = _rows(random, min(_BLOCK, share - first))
                file.writelines(_LINE % tuple(row) for row in rows.tolist())
    return [str(path) for path in paths]


def _rows(random, count):
    """A few ids of each slot are common, and most are rare. The label follows the first float."""
    floats = random.random((count, FLOATS))
    popularity = random.zipf(1.1, (count, ID_SLOTS)) % ID_LIMIT
    ids = (popularity * ID_SLOTS + np.arange(ID_SLOTS)) * 2654435761 % (ID_LIMIT - 1) + 1
    return np.column_stack([random.random(count) < floats[:, 0] / 2, floats, ids])


def variables(data):
    """Declare the label, the floats and the ids, with either framework's `static.data`."""
    return [
        data("label", [-1, 1], "int64"),
        data("dense", [-1, FLOATS], "float32"),
        *(data(f"C{number}", [-1, 1], "int64", lod_level=1) for number in range(1, ID_SLOTS + 1)),
    ]
