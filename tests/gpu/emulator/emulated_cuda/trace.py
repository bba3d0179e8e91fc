"""A trace lists what a rank has asked of its GPU, in order."""

import contextlib
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

_NOT_CALLERS = str(Path(__file__).parent), str(Path(torch.__file__).parent)


class Kernel(NamedTuple):
    name: str
    dtype: torch.dtype
    #: These are the bytes that it reads and writes.
    nbytes: int
    #: Only matmuls, convolutions and attention count any.
    flops: int


class Collective(NamedTuple):
    name: str
    dtype: torch.dtype
    #: These are the bytes of its largest side.
    nbytes: int
    ranks: int


class Synchronization(NamedTuple):
    """The host has waited until the GPU has done all that it was given."""

    cause: str
    caller: str


_traces = []


@contextlib.contextmanager
def tracing():
    _traces.append(events := [])
    try:
        yield events
    finally:
        _traces.pop()


@contextlib.contextmanager
def paused():
    outer, _traces[:] = [*_traces], []
    try:
        yield
    finally:
        _traces[:] = outer


def is_tracing():
    return bool(_traces)


def record(event):
    for each in _traces:
        each.append(event)


def record_synchronization(cause):
    if _traces:
        stack = reversed(traceback.extract_stack())
        caller = next((x for x in stack if not x.filename.startswith(_NOT_CALLERS)), None)
        record(Synchronization(cause, f"{caller.filename}:{caller.lineno}" if caller else ""))
