"""This module lets a thread iterate a loader while the training loop draws random numbers.

The loader seeds the global generators for each sample, and restores them afterwards. Another
thread that drew in between would get the sample's numbers, which differ from rank to rank.

PyTorch's draws can be redirected per thread, so a reading thread has a generator of its own.
NumPy's generator has a lock, which the thread holds while it loads. Python's has none: the thread
borrows it only if the loading draws from it, and then raises an error if the loop does too.
"""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from oarlock.base.errors import UsageError
from oarlock.graph.guards.reachable import state_of
from oarlock.parallel import _torch
from oarlock.parallel.loader.borrowed_random import GLOBAL_RANDOM, BorrowedRandom
from oarlock.parallel.loader.packing import digest

_GLOBAL_NUMPY = np.random.shuffle.__self__  # type: ignore[attr-defined]
GLOBAL_GENERATORS = (torch.default_generator, GLOBAL_RANDOM, _GLOBAL_NUMPY)
#: With the plain lock of an older NumPy, a thread that held it could not draw.
_CAN_LOCK_NUMPY = isinstance(np.random.MT19937(0).lock, type(threading.RLock()))
_WAY_OUT = "Read ahead with num_workers, or give the loop or the dataset a generator of its own."
_RESEEDING = {"manual_seed", "set_rng_state", "fork_rng", "set_seed", "seed_everything"}


class _ReadingThread(threading.local):
    def __init__(self) -> None:
        self.torch, self.python = torch.Generator(), BorrowedRandom()
        self.numpy = _GLOBAL_NUMPY if _CAN_LOCK_NUMPY else np.random.RandomState()
        self.is_reading_ahead = self.is_loading = False


class _PrivateDraws(_torch.Interceptor):
    """This mode gives the thread's own generator to each random operator that has none."""

    def intercept(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A worker that this thread forks inherits the mode, but has the globals to itself.
        if _is_main_thread() or kwargs.get("generator") is not None:
            return operator(*args, **kwargs)
        if seeded := _torch.overload_with_generator(operator, args, kwargs):
            _refuse_reseeding()
            return seeded(*args, **kwargs | {"generator": _THREAD.torch})
        return operator(*args, **kwargs)


_THREAD, _lock = _ReadingThread(), threading.RLock()


def generators_in_force() -> Sequence[Any]:
    """Return what serves this thread as the global generator of PyTorch, Python and NumPy."""
    if _is_main_thread():
        return GLOBAL_GENERATORS
    if not _THREAD.is_reading_ahead:
        return _THREAD.torch, *GLOBAL_GENERATORS[1:]
    return _THREAD.torch, _THREAD.python.own(), _THREAD.numpy


def before_batch(loop: threading.Thread) -> None:
    """Note that this thread is about to read a batch for a training loop that runs in `loop`."""
    if threading.current_thread() is not loop and not _is_main_thread():
        _THREAD.is_reading_ahead = True


def exclusively() -> contextlib.AbstractContextManager[Any]:
    """Inside this context, no other thread's loader has the global generators."""
    return _lock


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Inside this context, the loader may seed the generators, and its code may draw."""
    with _lock, contextlib.ExitStack() as stack:
        if not (_is_main_thread() or _THREAD.is_loading):
            _THREAD.is_loading = True
            stack.callback(setattr, _THREAD, "is_loading", False)
            (mode := _PrivateDraws()).start()
            stack.callback(mode.stop)
            if _THREAD.is_reading_ahead:
                stack.enter_context(_apart_in_numpy())
                stack.enter_context(_apart_in_python())
        yield


@contextlib.contextmanager
def _apart_in_python() -> Iterator[None]:
    python = _THREAD.python
    with python.watching():
        yield
    if python.has_collided or python.is_wanted:
        python.has_collided = python.is_wanted = False
        raise UsageError(
            "The training loop draws from random, and so does the loader, in a thread that "
            f"reads ahead. The ranks' loops would get different numbers. {_WAY_OUT}"
        )


@contextlib.contextmanager
def _apart_in_numpy() -> Iterator[None]:
    if _CAN_LOCK_NUMPY:
        with np.random.get_bit_generator().lock:  # type: ignore[attr-defined]
            yield
        return
    before = digest(state_of(_GLOBAL_NUMPY))
    yield
    if digest(state_of(_GLOBAL_NUMPY)) != before:
        raise UsageError(
            f"Something drew from numpy.random while a thread was loading a batch, and NumPy "
            f"{np.__version__} cannot keep two threads apart. {_WAY_OUT} Or upgrade NumPy."
        )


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


def _after_fork() -> None:
    """A worker has the generators to itself, whatever the threads of its parent were doing."""
    global _lock
    _lock = threading.RLock()
    if _CAN_LOCK_NUMPY:
        np.random.get_bit_generator().lock._at_fork_reinit()  # type: ignore[attr-defined]
    if sys.getprofile() == _THREAD.python.on_event:
        sys.setprofile(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
