"""These functions replace the handler that C++ runs in `std::terminate`, which aborts by default.

They do nothing in a process that has not loaded libstdc++.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable
from typing import Any

_Handler = ctypes.CFUNCTYPE(None)
#: This list keeps the installed callbacks alive, because C++ holds only a raw pointer.
_installed: list[object] = []
_SECONDS_TO_FINALIZE = 60


def before_termination(callback: Callable[[], None]) -> Callable[[], None]:
    """Make `std::terminate` run `callback` first, and return a function that undoes this."""

    def handler() -> None:
        with contextlib.suppress(Exception):
            callback()
        earlier()

    def undo() -> None:
        _set_terminate(earlier)
        _installed.remove(pointer)

    _installed.append(pointer := _Handler(handler))
    earlier = _set_terminate(pointer)
    return undo


def park_terminating_threads() -> None:
    """Make a thread that reaches `std::terminate` sleep until the process has exited.

    Python 3.14 does the same to daemon threads that wake during shutdown. The alarm bounds the
    shutdown, in case it waits for a parked thread or is itself parked.
    """
    if _set_terminate(ctypes.cast(ctypes.CDLL(None).pause, _Handler)):
        signal.alarm(_SECONDS_TO_FINALIZE)


def _set_terminate(handler: Any) -> Any:
    """Install a handler and return the previous one, or None if libstdc++ is not loaded."""
    try:
        set_terminate = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)._ZSt13set_terminatePFvvE
    except OSError:
        return None
    set_terminate.argtypes, set_terminate.restype = [_Handler], _Handler
    return set_terminate(handler)
