"""Holding Python's garbage collector back."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For work that makes many objects which all stay, as building a graph does.

    Each collection would go over all of PyTorch's. Of several threads that are in here at once,
    the one that turned the collector off turns it on again.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
