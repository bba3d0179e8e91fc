"""This module implements Paddle's `unique_name`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

__all__ = ["UniqueNameGenerator", "generate", "guard", "switch"]


class UniqueNameGenerator:
    """A generator counts each key's names from 0."""

    def __init__(self, prefix: str | None = None) -> None:
        self.prefix, self._counts = prefix or "", Counter[str]()

    def __call__(self, key: str) -> str:
        self._counts[key] += 1
        return f"{self.prefix}{key}_{self._counts[key] - 1}"


_generator: Callable[[str], str] = UniqueNameGenerator()


def generate(key: str) -> str:
    """Return `key_0`, then `key_1`, and so on."""
    return _generator(key)


def switch(new_generator: Callable[[str], str] | str | None = None) -> Callable[[str], str]:
    """Restart the counts, with that prefix if it is text, and return the old generator."""
    global _generator
    old = _generator
    _generator = new_generator if callable(new_generator) else UniqueNameGenerator(new_generator)
    return old


@contextlib.contextmanager
def guard(new_generator: Callable[[str], str] | str | None = None) -> Iterator[None]:
    """Call `switch` for the length of a `with`. To share weights, build each program inside one."""
    old = switch(new_generator)
    try:
        yield
    finally:
        switch(old)
