"""A reading thread borrows Python's global generator, and tells whether another thread used it.

`random.random` is a built-in method of one object, so it cannot be redirected, and it takes no
lock. But a profile function sees each of this thread's calls before it runs. At the first one, the
thread's own state goes into the global generator. The words that the calls take are counted, so
any other draw shows when the state is taken back.
"""

import contextlib
import functools
import operator
import random
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

GLOBAL_RANDOM: Any = random.shuffle.__self__  # type: ignore[attr-defined]
_BUILT_IN: Any = random.Random.__base__
_GAUSS = random.Random.gauss.__code__
_WORD_BITS = 32


class BorrowedRandom:
    def __init__(self) -> None:
        self._own = random.Random()
        #: This is the global state, as it was when it was last borrowed.
        self._others: Any = None
        #: Since `_own` was up to date, this thread has taken so many words. None means no loan.
        self._words: int | None = None
        self._is_counted = True
        #: Another thread has drawn while this one had the generator.
        self.has_collided = False
        #: The global generator has been used between two loans.
        self.is_wanted = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Inside this context, this thread's calls of `random` draw from `own()`."""
        profiler = sys.getprofile()
        sys.setprofile(self.on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
            self.own()

    def own(self) -> random.Random:
        """Give the global generator back, and return the thread's own."""
        if self._words is not None:
            self._catch_up(_swap(self._others))
            self._words = None
        return self._own

    def on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and getattr(called, "__self__", None) is GLOBAL_RANDOM:
            self._before_call(_words_taken(called.__name__, frame))
        elif not self._is_counted:
            self._own.setstate(GLOBAL_RANDOM.getstate())
            self._is_counted = True
        elif event == "call" and frame.f_code is _GAUSS and frame.f_locals["self"] is GLOBAL_RANDOM:
            self._before_call(0)  # It may return a value that it has kept, with no built-in call.

    def _before_call(self, words: int | None) -> None:
        if self._words is None:
            others, self._words = _swap(self._own.getstate()), 0
            self.is_wanted |= self._others not in (None, others)
            self._others = others
        if words is None:
            self._catch_up(GLOBAL_RANDOM.getstate())
            self._is_counted = False
        else:
            self._words += words

    def _catch_up(self, state: Any) -> None:
        self._own.getrandbits(_WORD_BITS * (self._words or 0))
        self.has_collided |= self._own.getstate()[1] != state[1]
        self._own.setstate(state)
        self._words = 0


def _words_taken(method: str, caller: FrameType) -> int | None:
    """Return how many words a built-in method will take. Its arguments cannot be seen."""
    if method == "getrandbits" and caller.f_code.co_name == "_randbelow_with_getrandbits":
        return -(-int(caller.f_locals["n"].bit_length()) // _WORD_BITS)
    return {"random": 2, "getstate": 0}.get(method)


def _swap(state: Any) -> Any:
    """Give the global generator this state, and return the one that it had."""
    version, words, gaussian = state
    get = functools.partial(_BUILT_IN.getstate, GLOBAL_RANDOM)
    put = functools.partial(_BUILT_IN.setstate, GLOBAL_RANDOM, words)
    old_words, _ = map(operator.call, (get, put))  # No bytecode, so no thread, runs in between.
    old_gaussian, GLOBAL_RANDOM.gauss_next = GLOBAL_RANDOM.gauss_next, gaussian
    return version, old_words, old_gaussian
