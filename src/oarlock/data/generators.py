"""Generators turn raw lines into slot lines.

One starts for each file, so this module avoids torch.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import Any, TypeAlias

from oarlock.base.errors import ArgumentError, ArgumentTypeError, UnsupportedError

__all__ = ["MultiSlotDataGenerator", "MultiSlotStringDataGenerator"]

#: A sample lists each slot's name and values, in the order of `use_var`.
Sample: TypeAlias = Iterable[tuple[str, Any]]
#: Paddle's scripts return a generator function, and a plain generator does as well.
Samples: TypeAlias = Iterable[Sample | None] | Callable[[], Iterable[Sample | None]]


class MultiSlotDataGenerator:
    """A generator prints slot lines.

    Subclass it with a `generate_sample`, and call `run_from_stdin` in a `pipe_command`.

    >>> class Squares(MultiSlotDataGenerator):
    ...     def generate_sample(self, line):
    ...         for number in (2, 3):
    ...             yield [("label", [number % 2]), ("powers", [number, number**2])]
    >>> Squares().run_from_memory()
    1 0 2 2 4
    1 1 2 3 9
    """

    # On the class, because subclasses seldom call `super().__init__`.
    batch_size_ = 32

    def generate_sample(self, line: Any) -> Samples:
        """Return the samples of one raw line, each `[(slot name, [values]), ...]`.

        A None is skipped.
        """
        raise UnsupportedError(f"{type(self).__name__} must define generate_sample(self, line).")

    def generate_batch(self, samples: list[Sample]) -> Samples:
        """Return the samples to print for a batch of `set_batch` samples.

        Override this to pad them, for example.
        """
        return samples

    def set_batch(self, batch_size: int) -> None:
        """Set how many samples `generate_batch` is given at a time."""
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise ArgumentError(f"set_batch takes a positive whole number, not {batch_size!r}.")
        self.batch_size_ = batch_size

    def run_from_stdin(self) -> None:
        """Print the slot lines for each line of standard input."""
        self._print(self._samples_of(sys.stdin))

    def run_from_memory(self) -> None:
        """Print the slot lines of `generate_sample(None)`."""
        self._print(_each(self.generate_sample(None), "generate_sample"))

    def _samples_of(self, lines: Iterable[str]) -> Iterator[Sample]:
        for number, line in enumerate(lines, 1):
            try:
                yield from _each(self.generate_sample(line), "generate_sample")
            except Exception as error:
                error.add_note(f"That was on line {number} of the input: {line[:200]!r}")
                raise

    def _print(self, samples: Iterator[Sample]) -> None:
        first_names: tuple[str, ...] = ()
        while batch := list(itertools.islice(samples, self.batch_size_)):
            lines = []
            for sample in _each(self.generate_batch(batch), "generate_batch"):
                names, line = self._line(sample)
                if names != (first_names := first_names or names):
                    raise ArgumentError(
                        "Every sample needs the same slots in the same order, but the first has "
                        f"{list(first_names)} and a later one has {list(names)}."
                    )
                lines.append(line)
            sys.stdout.write("".join(lines))
        sys.stdout.flush()

    def _line(self, sample: Sample) -> tuple[tuple[str, ...], str]:
        names: list[str] = []
        words: list[str] = []
        for pair in sample if isinstance(sample, list | tuple | zip) else [sample]:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
                raise ArgumentError(
                    f"A sample is a list of (slot name, [values]), which {pair!r} is not one of."
                )
            name, values = pair[0], pair[1]
            if hasattr(values, "tolist"):
                values = values.tolist()
            if not isinstance(values, list | tuple | range) or not values:
                raise ArgumentError(
                    f"Slot {name!r} needs a list of one value or more, not {values!r}. "
                    "Give a 0 for a slot without values."
                )
            names.append(name)
            words.append(str(len(values)))
            for value in values:
                words.append(self._word(name, value))
        if not names:
            raise ArgumentError("A sample has no slots. Yield None to skip a line.")
        return tuple(names), " ".join(words) + "\n"

    def _word(self, slot: str, value: Any) -> str:
        if type(value) is int or type(value) is float:
            return str(value)
        if isinstance(value, Real):
            return str(int(value) if isinstance(value, Integral) else float(value))
        raise ArgumentError(
            f"Slot {slot!r} has the value {value!r}, which is not a number. For numbers that are "
            "text already, use a MultiSlotStringDataGenerator."
        )


class MultiSlotStringDataGenerator(MultiSlotDataGenerator):
    """This generator's values may be text, which is printed as it is."""

    def _word(self, slot: str, value: Any) -> str:
        words = str(value).split()
        if len(words) != 1:
            raise ArgumentError(f"Slot {slot!r} has the value {value!r}, which is not one word.")
        return words[0]


def _each(samples: Samples, method: str) -> Iterator[Sample]:
    found = samples() if callable(samples) else samples
    if not isinstance(found, Iterable):
        raise ArgumentTypeError(
            f"{method} must yield samples, or return a function that does, but it gave {found!r}."
        )
    return (sample for sample in found if sample is not None)
