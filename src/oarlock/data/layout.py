"""This module describes a line of a slot file, and explains what is wrong with a malformed one."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from oarlock._native import slots as native
from oarlock.base.sizes import format_size
from oarlock.base.words import counted
from oarlock.data import page_views
from oarlock.data.columns import LENGTH, Examples, SlotColumn, words_in
from oarlock.data.slot import Slot

#: These words may come before a line's slots, in this order.
INS_ID, CONTENT, LOG_KEY = "@ins_id", "@content", "@logkey"

_DTYPES = {"i": np.int64, "f": np.float32, "w": np.uint8}
_VALUES = {
    "i": "a whole number that fits in 64 bits",
    "f": "a number that fits in a float32",
    "w": f"a word of at most {native.MAX_COUNT:,} bytes",
}
_FAULTS = {
    "line too long": f": it is longer than the limit of {format_size(native.MAX_LINE)}.",
    "line ends early": ", {field}: the line ends too soon. Does use_var match the file?",
    "line goes on": (
        ": {word} follows {field}, which is the last. use_var must list every slot of the file."
    ),
    "bad count": (
        f", {{field}}: it must begin with a count from 1 to {native.MAX_COUNT:,}, not {{word}}. "
        "Write '1 0' for a slot without values."
    ),
    "wrong width": ", {field}: it takes {width}, but its count is {word}.",
    "bad value": ", {field}: {word} is not {value}.",
    "lone CR": ": it has a carriage return inside. Lines must end in LF or CRLF, not in CR alone.",
    "bad key": ", {field}: {word} is not 11 characters and then 21 hexadecimal digits.",
}
_LONGEST_QUOTE = 40


class MalformedLineError(ValueError):
    """This error's `text` follows the file's name and the line's number in the final message."""

    def __init__(self, lines_before: int, text: str) -> None:
        self.lines_before, self.text = lines_before, text


@dataclass(frozen=True)
class _Field:
    name: str
    kind: str
    row_shape: tuple[int, ...] = (1,)
    #: Every line has this count. It is 0 if the count varies.
    width: int = 0

    @classmethod
    def of(cls, slot: Slot) -> "_Field":
        kind, row = "f" if slot.dtype.is_floating_point else "i", slot.shape[1:]
        return cls(slot.name, kind, row, 0 if slot.is_sparse else math.prod(row))

    def column(self, values: bytes, lengths: bytes) -> SlotColumn:
        rows = np.frombuffer(values, _DTYPES[self.kind]).reshape(-1, *self.row_shape)
        return SlotColumn.of(rows, np.frombuffer(lengths, LENGTH))

    def explain(self, fault: str, word: bytes) -> str:
        quote = repr(word[:_LONGEST_QUOTE].decode(errors="replace"))
        return _FAULTS[fault].format(
            field=f"its {self.name[1:]}" if self.kind == "w" else f"slot {self.name!r}",
            word=quote + "..." * (len(word) > _LONGEST_QUOTE),
            width=counted(self.width or 1, "value"),
            value=_VALUES[self.kind],
        )


@dataclass(frozen=True)
class LineFormat:
    slots: tuple[Slot, ...]
    leading_words: tuple[str, ...] = ()
    drops_zeros: bool = False

    @functools.cached_property
    def _fields(self) -> list[_Field]:
        return [*(_Field(name, "w") for name in self.leading_words), *map(_Field.of, self.slots)]

    def parse(self, text: bytes) -> tuple[int, Examples]:
        """Return the number of lines, blank ones included, and their examples."""
        kinds = [(each.kind, each.width) for each in self._fields]
        try:
            lines, columns = native.parse(text, kinds, self.drops_zeros)
        except ValueError as error:
            fault, lines, index, word = error.args
            if b"\r" in text.split(b"\n", lines + 1)[lines].strip():
                fault = "lone CR"
            field = self._fields[min(index, len(self._fields) - 1)]
            raise MalformedLineError(lines, field.explain(fault, word)) from None
        pairs = zip(self._fields, columns, strict=True)
        examples = {x.name: x.column(*column) for x, column in pairs if x.name != CONTENT}
        if LOG_KEY in examples:
            examples[LOG_KEY] = self._decoded(words_in(examples[LOG_KEY]), text)
        return lines, examples

    def _decoded(self, log_keys: list[bytes], text: bytes) -> SlotColumn:
        matches = [*map(page_views.LOG_KEY_FORM.match, log_keys)]
        if None in matches:
            filled = [at for at, line in enumerate(text.split(b"\n")) if line.strip(b" \t\r")]
            bad = matches.index(None)
            raise MalformedLineError(
                filled[bad], _Field(LOG_KEY, "w").explain("bad key", log_keys[bad])
            )
        return page_views.decoded(filter(None, matches))
