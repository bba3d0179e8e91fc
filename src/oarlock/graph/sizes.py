"""A symbolic size is an integer that remembers how it follows from the sizes of the batch.

A `Size` is an `int`, whose value is the one that it had at capture. So costs, buckets and messages
need not know of it, while the sharding rules and the partitioner, by doing their usual arithmetic,
write a program that holds at every size.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, ParamSpec, Self, TypeAlias

import numpy as np
import torch

_P = ParamSpec("_P")
#: A polynomial maps each product of factors to its coefficient. A factor is Python source.
Terms: TypeAlias = Mapping[tuple[str, ...], int]
#: This maps each symbol to its value in one step.
Sizes: TypeAlias = Mapping[str, int]

#: The source of a factor may call these.
FUNCTIONS: dict[str, Any] = {"math": math, "torch": torch}


class Size(int):
    """`==` and `%` answer for all values of the symbols, and `<` for those at capture.

    >>> samples, length = Size.opaque("samples", 4), Size.opaque("length", 6)
    >>> samples * length * 8 // (2 * samples), int(samples * length)
    (4*length, 24)
    >>> samples * length % samples == 0, length % 2 == 0, samples == 4
    (True, False, False)
    """

    terms: Terms

    @staticmethod
    def opaque(source: str, value: int) -> int:
        """Return a size whose only factor is a symbol, or any expression in brackets."""
        return _size({(source,): 1}, value)

    def __add__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        terms = Counter(self.terms)
        terms.update(terms_of(other))
        return _size(terms, int(self) + int(other))

    def __mul__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        terms = Counter[tuple[str, ...]]()
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                terms[tuple(sorted(left + right))] += a * b
        return _size(terms, int(self) * int(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __divmod__(self, other: int) -> tuple[int, int]:
        return _divided(self, other) if isinstance(other, int) else divmod(int(self), other)

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return _divided(other, self)

    def __floordiv__(self, other: int) -> int:
        return divmod(self, other)[0]

    def __rfloordiv__(self, other: int) -> int:
        return divmod(other, self)[0]

    def __mod__(self, other: int) -> int:
        return divmod(self, other)[1]

    def __rmod__(self, other: int) -> int:
        return divmod(other, self)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return True  # It cannot be shown to be zero.

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return self._source

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    @functools.cached_property
    def _source(self) -> str:
        return " + ".join(
            "*".join(factors if coefficient == 1 and factors else (str(coefficient), *factors))
            for factors, coefficient in sorted(self.terms.items())
        )


class Ratio(float):
    """A ratio is a float that follows from sizes, such as attention's scale. It is opaque."""

    source: str

    def __new__(cls, source: str, value: float) -> Self:
        ratio = super().__new__(cls, value)
        ratio.source = source
        return ratio

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ratio) and self.source == other.source

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.source)

    def __repr__(self) -> str:
        return self.source

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class Largest:
    """This finds the largest of thousands of sizes quickly, at any values of their symbols.

    >>> length = Size.opaque("length", 6)
    >>> Largest([length * length, 8 * length + 1]).at({"length": 10})
    100
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        polynomials = [*map(terms_of, set(sizes))]
        products = sorted({factors for each in polynomials for factors in each})
        self._source = f"[{', '.join('*'.join(each) or '1' for each in products)}]"
        self._coefficients = np.array([[x.get(each, 0) for each in products] for x in polynomials])

    def at(self, sizes: Sizes) -> int:
        return int((self._coefficients @ evaluate(self._source, sizes)).max())


def symbolic(function: Callable[_P, int]) -> Callable[_P, int]:
    """Decorate a function so that, given a `Size`, it returns one that calls it again each step."""
    FUNCTIONS[function.__name__] = function

    @functools.wraps(function)
    def call(*args: Any) -> int:
        if Size not in map(type, args):
            return function(*args)  # type: ignore[call-arg]
        source = f"{function.__name__}({', '.join(map(repr, args))})"
        return Size.opaque(source, function(*map(int, args)))  # type: ignore[arg-type, call-arg]

    return call  # type: ignore[return-value]


def quotient(dividend: int, divisor: int) -> float:
    """Divide symbolically. `/` by itself would give the value at capture."""
    value = dividend / divisor
    return (
        Ratio(f"(({dividend!r}) / ({divisor!r}))", value)
        if is_symbolic((dividend, divisor))
        else value
    )


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def symbolic_in(value: Any) -> Iterator[Size | Ratio]:
    """Yield the symbolic numbers in an argument or a type, at any depth of lists and tuples."""
    if isinstance(value, Size | Ratio):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from symbolic_in(each)


def is_symbolic(value: Any) -> bool:
    return any(True for _ in symbolic_in(value))


def evaluated(value: Any, sizes: Mapping[str, Any] | None = None) -> Any:
    """Return an argument or a type with plain numbers: at these sizes, or at the captured ones."""
    if isinstance(value, Size | Ratio):
        if sizes is None:
            return int(value) if isinstance(value, Size) else float(value)
        return evaluate(repr(value), sizes)
    if not is_symbolic(value):
        return value
    items = [evaluated(each, sizes) for each in value]
    if hasattr(value, "_make"):
        return value._make(items)
    return items if isinstance(value, list) else tuple(items)


def evaluate(source: str, sizes: Mapping[str, Any]) -> Any:
    return eval(_compiled(source), FUNCTIONS, sizes)


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> CodeType:
    return compile(source, "<oarlock sizes>", "eval")


def _size(terms: Terms, value: int) -> int:
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    if not any(terms):
        return value
    size = Size(value)
    size.terms = terms
    return size


def _divided(dividend: int, divisor: int) -> tuple[int, int]:
    quotient, rest = divmod(int(dividend), int(divisor))
    if (terms := _exact_quotient(terms_of(dividend), terms_of(divisor))) is not None:
        return _size(terms, quotient), 0
    return (
        Size.opaque(f"(({dividend!r}) // ({divisor!r}))", quotient),
        Size.opaque(f"(({dividend!r}) % ({divisor!r}))", rest),
    )


def _exact_quotient(dividend: Terms, divisor: Terms) -> Terms | None:
    """Return None unless the divisor is a single product that divides every term."""
    if len(divisor) != 1:
        return None
    ((common, scale),), quotient = divisor.items(), {}
    for factors, coefficient in dividend.items():
        rest = Counter(factors)
        rest.subtract(common)
        if coefficient and (coefficient % scale or min(rest.values(), default=0) < 0):
            return None
        quotient[tuple(sorted(rest.elements()))] = coefficient // scale
    return quotient
