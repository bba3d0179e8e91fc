"""The writer puts together the C function that computes one row of a region.

Every value is a `float`, whatever its dtype. Values of one width share a loop, until a reduction or
a move along the row needs them complete. They then pass through a buffer to the next stage's loops.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

#: This is the width of a term that has one value for the whole row.
SCALAR = "1"


class Term(NamedTuple):
    """A term is a C expression for element `j` of a row."""

    text: str
    #: This is a C expression too.
    width: str = SCALAR
    #: The term is known from this stage on.
    stage: int = 0
    #: It is a variable of its stage's loop, and so cannot be named outside that loop.
    is_local: bool = False


class RowWriter:
    def __init__(self) -> None:
        self.buffers = 0
        #: Each stage begins with statements, which are followed by a loop for each width.
        self._statements: dict[int, list[str]] = defaultdict(list)
        self._loops: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._buffer_of: dict[tuple[Term, str], str] = {}
        self._names = (f"v{each}" for each in itertools.count())

    def map(self, template: str, *terms: Term) -> Term:
        """Apply a template such as `{0} * {1}` to each element."""
        stage = max((each.stage for each in terms), default=0)
        width = next((each.width for each in terms if each.width != SCALAR), SCALAR)
        name, texts = next(self._names), [self._text_in(stage, each) for each in terms]
        self._lines(stage, width).append(f"const float {name} = {template.format(*texts)};")
        return Term(name, width, stage, is_local=width != SCALAR)

    def reduce(self, function: str, term: Term, width: str) -> Term:
        """Reduce a row of that width with one of the functions of `functions.h`."""
        row = self._buffered(term, width)
        return self.map("{0}", Term(f"{function}({row}, {width})", SCALAR, term.stage + 1))

    def part(self, term: Term, columns: range) -> Term:
        if term.width == SCALAR:
            return term
        index = f"{columns.start} + j" if len(columns) > 1 else columns.start
        return Term(
            f"{self._buffered(term, term.width)}[{index}]", str(len(columns)), term.stage + 1
        )

    def join(self, pieces: Sequence[tuple[Term, int]]) -> Term:
        """Concatenate terms, each of which is given with its width."""
        row, start = self._new_buffer(), 0
        for term, width in pieces:
            self.assign(f"{row}[{start} + j] = {{}}", term, str(width))
            start += width
        stage = max(term.stage for term, _ in pieces) + 1
        return Term(f"{row}[{'j' if start > 1 else 0}]", str(start), stage)

    def assign(self, template: str, term: Term, width: str) -> None:
        """Run a statement about a term for each `j` below the width."""
        self._loops[term.stage][width].append(f"{template.format(term.text)};")

    def lines(self) -> list[str]:
        lines = [f"float *b{each} = buffers + {each} * pitch;" for each in range(self.buffers)]
        for stage in sorted({*self._statements, *self._loops}):
            lines += self._statements[stage]
            for width, body in self._loops[stage].items():
                lines += ["#pragma omp simd", f"for (int j = 0; j < {width}; j++) {{"]
                lines += [*(f"    {each}" for each in body), "}"]
        return lines

    def _lines(self, stage: int, width: str) -> list[str]:
        return self._statements[stage] if width == SCALAR else self._loops[stage][width]

    def _text_in(self, stage: int, term: Term) -> str:
        is_gone = term.is_local and term.stage < stage
        return f"{self._buffered(term, term.width)}[j]" if is_gone else term.text

    def _buffered(self, term: Term, width: str) -> str:
        if (term, width) not in self._buffer_of:
            row = self._buffer_of[term, width] = self._new_buffer()
            self.assign(f"{row}[j] = {{}}", term, width)
        return self._buffer_of[term, width]

    def _new_buffer(self) -> str:
        self.buffers += 1
        return f"b{self.buffers - 1}"
