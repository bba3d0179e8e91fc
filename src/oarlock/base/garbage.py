"""This module pauses Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector during work whose many objects all stay, such as building a graph.

    Each collection would go over all of PyTorch's objects. If several threads are in here at once,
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
