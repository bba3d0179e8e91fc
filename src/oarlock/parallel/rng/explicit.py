"""`rng_state` lets a script say whom its draws are for."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Literal

from oarlock.base._torch import uncompiled
from oarlock.base.errors import ArgumentError
from oarlock.parallel.rng.loop_draws import LOOP
from oarlock.parallel.rng.streams import NOW, RankStream, is_in_checkpoint, shared_in_checkpoint


def rng_state(name: Literal["local_seed", "global_seed"]) -> AbstractContextManager[None]:
    """Say whom the draws inside this context are for, under `DataParallel` or ZeRO.

    With `"local_seed"` they are for this rank's samples, so each rank gets other numbers. With
    `"global_seed"` they are for the whole batch, so all ranks get the same. The names are those of
    Paddle's tracker. While no model is wrapped, the context does nothing.
    """
    if name not in ("local_seed", "global_seed"):
        raise ArgumentError(f'rng_state takes "local_seed" or "global_seed", not {name!r}.')
    return _Told(name == "local_seed")


class _Told:
    def __init__(self, is_per_sample: bool) -> None:
        self._is_per_sample, self._stack = is_per_sample, contextlib.ExitStack()

    def __enter__(self) -> None:
        uncompiled(self._enter)()

    def __exit__(self, *_: object) -> None:
        uncompiled(self._stack.close)()

    def _enter(self) -> None:
        self._stack.enter_context(_told(self._is_per_sample))


@contextlib.contextmanager
def _told(is_per_sample: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, NOW, "told", NOW.told)
        NOW.told = is_per_sample
        if is_per_sample and (position := LOOP.position) is not None:
            stack.enter_context(RankStream(position))
        elif not is_per_sample and NOW.stream is not None:
            if is_in_checkpoint(of_model=True):
                raise shared_in_checkpoint("rng_state")
            stack.enter_context(NOW.stream.suspended("", 0))
        yield
