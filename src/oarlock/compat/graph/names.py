"""Paddle's `unique_name`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

__all__ = ["UniqueNameGenerator", "generate", "guard", "switch"]


class UniqueNameGenerator:
    """Counts each key's names from 0."""

    def __init__(self, prefix: str | None = None) -> None:
        self.prefix, self._counts = prefix or "", Counter[str]()

    def __call__(self, key: str) -> str:
        self._counts[key] += 1
        return f"{self.prefix}{key}_{self._counts[key] - 1}"


_generator: Callable[[str], str] = UniqueNameGenerator()


def generate(key: str) -> str:
    """`key_0`, then `key_1`, and so on."""
    return _generator(key)


def switch(new_generator: Callable[[str], str] | str | None = None) -> Callable[[str], str]:
    """Starts the counts afresh, with that prefix if it is text. Returns the old generator."""
    global _generator
    old = _generator
    _generator = new_generator if callable(new_generator) else UniqueNameGenerator(new_generator)
    return old


@contextlib.contextmanager
def guard(new_generator: Callable[[str], str] | str | None = None) -> Iterator[None]:
    """`switch`, inside a `with`. Programs that are to share weights are each built in one."""
    old = switch(new_generator)
    try:
        yield
    finally:
        switch(old)
