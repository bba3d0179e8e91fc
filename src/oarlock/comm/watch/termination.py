"""Gloo's thread ends the process when a message is longer than expected. This gets a word in."""

import contextlib
import ctypes
import os
from collections.abc import Callable

_Handler = ctypes.CFUNCTYPE(None)
#: C++ holds no reference to these.
_installed: list[object] = []


def before_termination(callback: Callable[[], None]) -> Callable[[], None]:
    """Has `std::terminate` call that first, in the thread at fault. Returns what undoes this."""
    try:
        set_terminate = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)._ZSt13set_terminatePFvvE
    except OSError:
        return lambda: None
    set_terminate.argtypes, set_terminate.restype = [_Handler], _Handler

    def handler() -> None:
        with contextlib.suppress(Exception):
            callback()
        earlier()

    def undo() -> None:
        set_terminate(earlier)
        _installed.remove(pointer)

    _installed.append(pointer := _Handler(handler))
    earlier = set_terminate(pointer)
    return undo
