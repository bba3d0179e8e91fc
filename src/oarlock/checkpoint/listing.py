"""These functions describe a checkpoint's contents for `oarlock checkpoint show`."""

import reprlib
from collections.abc import Iterator

from oarlock.base.sizes import format_size
from oarlock.base.words import excerpt
from oarlock.checkpoint.manifest import TensorEntry
from oarlock.checkpoint.readers.reader import CheckpointReader
from oarlock.checkpoint.state import values
from oarlock.checkpoint.state.saved import marker_of
from oarlock.checkpoint.tensor_file import ShapeAndDtype


def totals(reader: CheckpointReader) -> str:
    entries = reader.entries.values()
    tensors = {each.pieces or each.path: each for each in entries if isinstance(each, TensorEntry)}
    files = {piece.file for each in tensors.values() for piece in each.pieces}
    specs = [ShapeAndDtype(each.shape, each.torch_dtype) for each in tensors.values() if each.dtype]
    size = f" of {format_size(sum(each.nbytes for each in specs))}" if specs else ""
    return f"{len(tensors)} tensor(s){size} in {len(files)} file(s)"


def rows(reader: CheckpointReader) -> Iterator[tuple[str, str]]:
    """Yield each key and a line about it, both free of terminal control codes."""
    varying = {key for own in reader.own.values() for key in own}
    not_finite = set(reader.known_not_finite or ())
    first_key: dict[object, str] = {}
    short = reprlib.Repr()
    short.maxdict, short.maxstring = 12, 60
    for key, entry in reader.entries.items():
        if isinstance(entry, TensorEntry):
            text = f"{entry.dtype or ''}{list(entry.shape)}"
            if entry.pieces and (first := first_key.setdefault(entry.pieces, key)) != key:
                text += f", tied to {first}"
            text += ", not finite" * (key in not_finite)
        elif marker_of(entry) is None:
            text = short.repr(values.decode(entry.value))
        else:
            continue
        yield _shown(key), _shown(text) + ", differs between ranks" * (key in varying)


def _shown(text: str) -> str:
    return excerpt(text if text.isprintable() else ascii(text))
