"""This module lets a thread iterate a loader while the training loop draws random numbers.

The loader seeds the global generators for each sample, and restores them afterwards. Another
thread that drew in between would get the sample's numbers, which differ from rank to rank.

PyTorch's draws can be redirected per thread, so a reading thread has a generator of its own.
Python's and NumPy's cannot. The thread borrows those two until the loop is seen to use one. It then
leaves that one alone, or raises an error if the loading needs it too.
"""

import contextlib
import os
import random
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from oarlock.base.errors import UsageError
from oarlock.graph.guards.reachable import state_of
from oarlock.parallel import _torch
from oarlock.parallel.loader.packing import digest

GLOBAL_GENERATORS = (torch.default_generator, random.shuffle.__self__, np.random.shuffle.__self__)  # type: ignore[attr-defined]
_PYTHON, _NUMPY = 1, 2
_PAUSE_SECONDS = 0.05
_RESEEDING = {"manual_seed", "set_rng_state", "fork_rng", "set_seed", "seed_everything"}


class _ReadingThread(threading.local):
    def __init__(self) -> None:
        self.generators: list[Any] = [torch.Generator(), *GLOBAL_GENERATORS[1:]]
        self.is_reading_ahead = False
        #: This counts the batches, and the nested calls of `borrowed`.
        self.batches = self.depth = 0
        #: For each borrowed generator, this is a digest of the state that it was last seen in.
        self.expected: dict[int, str] = dict.fromkeys([_PYTHON, _NUMPY], "")
        self.used_by_loading: set[int] = set()

    def changed(self) -> set[int]:
        """Return the borrowed generators that have been used since the last call."""
        before = self.expected
        self.expected = {each: digest(state_of(self.generators[each])) for each in before}
        return {each for each, state in before.items() if state not in ("", self.expected[each])}

    def give_up(self, index: int) -> None:
        if index in self.used_by_loading:
            name = "random" if index == _PYTHON else "numpy.random"
            raise UsageError(
                f"The training loop draws from {name}, and so does the loader, in a thread that "
                "reads ahead. The ranks' loops would get different numbers. Read ahead with "
                "num_workers instead, or give the loop or the dataset a generator of its own."
            )
        self.generators[index] = random.Random() if index == _PYTHON else np.random.RandomState()
        del self.expected[index]


class _PrivateDraws(_torch.Interceptor):
    """This mode gives the thread's own generator to each random operator that has none."""

    def intercept(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A worker that this thread forks inherits the mode, but has the globals to itself.
        if _is_main_thread() or kwargs.get("generator") is not None:
            return operator(*args, **kwargs)
        if seeded := _torch.overload_with_generator(operator, args, kwargs):
            _refuse_reseeding()
            return seeded(*args, **kwargs | {"generator": _THREAD.generators[0]})
        return operator(*args, **kwargs)


_THREAD, _lock = _ReadingThread(), threading.RLock()


def generators_in_force() -> Sequence[Any]:
    """Return what serves this thread as the global generator of PyTorch, Python and NumPy."""
    return GLOBAL_GENERATORS if _is_main_thread() else _THREAD.generators


def before_batch(loop: threading.Thread) -> None:
    """Note that this thread is about to read a batch for a training loop that runs in `loop`."""
    if threading.current_thread() is loop or _is_main_thread():
        return
    _THREAD.is_reading_ahead = True
    # A thread that is always reading would never see the loop's draws, so it pauses now and then.
    if _THREAD.batches.bit_count() == 1 and _THREAD.expected:
        time.sleep(_PAUSE_SECONDS)
    _THREAD.batches += 1


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Inside this context, the loader may seed the generators, and its code may draw."""
    with _lock, contextlib.ExitStack() as stack:
        if not _is_main_thread() and not _THREAD.depth:
            for index in _THREAD.changed() if _THREAD.is_reading_ahead else ():
                _THREAD.give_up(index)
            (mode := _PrivateDraws()).start()
            stack.callback(mode.stop)
        _THREAD.depth += 1
        try:
            yield
        finally:
            _THREAD.depth -= 1


@contextlib.contextmanager
def assigning() -> Iterator[None]:
    """Inside this context the generators are seeded or restored, which does not count as a draw."""
    if is_observed := _THREAD.is_reading_ahead and not _is_main_thread():
        _THREAD.used_by_loading |= _THREAD.changed()
    yield
    if is_observed:
        _THREAD.changed()


def _refuse_reseeding() -> None:
    """Loading code that seeds PyTorch would seed the loop's generator, and not its own."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(f"{__package__}.") and module != __name__:
            return
        if not module.startswith("torch.") and (found := _RESEEDING & {*frame.f_code.co_names}):
            raise UsageError(
                f"{frame.f_code.co_qualname} calls {min(found)} in a thread that reads ahead, and "
                "would disturb the training loop's random numbers. Read ahead with num_workers "
                "instead, or draw from a torch.Generator of its own."
            )


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
