"""This is oarlock's pytest plug-in, which pytest finds once oarlock is installed."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import pytest

from oarlock.testing.ranks import Ranks


@pytest.fixture(scope="session")
def ranks() -> Iterator[Callable[..., Ranks]]:
    """Provide cached pools, as in `ranks(3).run(function)`. The arguments are those of `Ranks`."""
    with contextlib.ExitStack() as pools:
        yield functools.cache(lambda *args, **kwargs: pools.enter_context(Ranks(*args, **kwargs)))
