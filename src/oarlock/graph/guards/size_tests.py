"""This module finds code that can tell a symbolic size from an `int`, and so take another path."""

import dis
import functools
import types
from collections import defaultdict
from typing import NamedTuple

import torch

_TESTS, _INTEGERS = {"isinstance", "type"}, {"int", "Integral", "Real", "Number"}
_SIZES = {"shape", "size", "numel", "len"}

#: These are the ids of the code that turns a size into text, which gives its symbol's name.
SPELLING = frozenset(id(each.__code__) for each in (torch.SymInt.__repr__, torch.SymFloat.__repr__))


class _TypeTests(NamedTuple):
    of_sizes: bool
    variables: frozenset[str]


def has_tested_a_size(frame: types.FrameType) -> bool:
    """Inspect a frame that is about to return. A line that has not run may count too."""
    of_sizes, variables = _tests_for_int(frame.f_code)
    values = map(frame.f_locals.get, variables) if variables else ()
    return of_sizes or any(isinstance(each, torch.SymInt) for each in values)


@functools.lru_cache(maxsize=2**14)
def _tests_for_int(code: types.CodeType) -> _TypeTests:
    """Collect the names on the lines that ask whether something is an integer."""
    by_line = defaultdict[int | None, set[str]](set)
    for each in dis.get_instructions(code) if _TESTS.intersection(code.co_names) else ():
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if each.opname.startswith("LOAD") and each.positions:
            by_line[each.positions.lineno].update(x for x in names if isinstance(x, str))
    tests = [x for x in by_line.values() if x & _TESTS and x & _INTEGERS and "SymInt" not in x]
    named = frozenset().union(*tests)
    return _TypeTests(bool(named & _SIZES), named)
