"""The pytest plug-in. Installing oarlock is enough for pytest to find it."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import pytest

from oarlock.testing.ranks import Ranks


@pytest.fixture(scope="session")
def ranks() -> Iterator[Callable[..., Ranks]]:
    """`ranks(3).run(function)`. It takes the arguments of `Ranks`, and keeps each pool it makes."""
    with contextlib.ExitStack() as pools:
        yield functools.cache(lambda *args, **kwargs: pools.enter_context(Ranks(*args, **kwargs)))
