"""The tracer is what a variable calls when Python or PyTorch computes with it.

Variables, blocks and programs are plain data, and the modules that record operators are built on
top of them. This module is the one link from the data back up to the recording.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from oarlock.compat.graph.metadata import Phase, StaticMeta


class Tracer:
    #: Appends a call of a PyTorch function to the current block. The package's `__init__` sets it.
    record_call: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
    #: Answers a comparison of free sizes, and records a check of the answer. It is set likewise.
    assume: Callable[[Any], bool]

    def __init__(self) -> None:
        #: Whether a module that was called with a variable is running.
        self.is_in_module = False
        #: The metadata that each new node gets.
        self.meta = StaticMeta(phase=Phase.FORWARD)


TRACER = Tracer()


@contextlib.contextmanager
def marking(**meta: Any) -> Iterator[None]:
    before, TRACER.meta = TRACER.meta, TRACER.meta._replace(**meta)
    try:
        yield
    finally:
        TRACER.meta = before
