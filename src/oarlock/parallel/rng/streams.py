"""Gives each rank random numbers of its own for its own samples, and leaves the script's alike.

A rank's stream is seeded from the state of the script's generator, which then moves on by one draw,
however much the rank has drawn. So that generator holds all the state that there is: seeding it
repeats a run, a checkpoint resumes it, and activation checkpointing rewinds it.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oarlock.base._torch import in_backward, uncompiled
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.transport import Transport
from oarlock.parallel.fingerprints import fingerprint

#: The upper half of each stream's seed, by which a generator is known to be on one.
_MARK = 0x6F61726C
_NO_TURN = contextlib.nullcontext()


class _Turns:
    """A thread that reads a loader ahead exchanges the generators' state, as a stream does.

    The loader never communicates in its turn, so a model may in its own.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._readers = weakref.WeakSet[threading.Thread]()

    @property
    def are_needed(self) -> bool:
        return bool(self._readers) and any(each.is_alive() for each in list(self._readers))

    def to_read(self) -> contextlib.AbstractContextManager[object]:
        if (thread := threading.current_thread()) is not threading.main_thread():
            self._readers.add(thread)
        return self._lock

    def to_draw(self) -> contextlib.AbstractContextManager[object]:
        # A GPU's backward has a thread of its own, which the caller's turn must not shut out.
        return self._lock if self.are_needed and not in_backward() else _NO_TURN


class _Draws:
    """Keeps the script's generator in step on a rank that drew less: it had no samples, say."""

    def __init__(self) -> None:
        #: How often a model has moved that generator on, since the last average.
        self.count = 0
        #: Whether backward repeats some model's draws, for activation checkpointing.
        self.are_repeated = False

    def report(self) -> list[int]:
        """`catch_up` takes the largest of each over the ranks."""
        return [self.count, -self.count]

    def catch_up(self, report: Sequence[int], *transports: Transport) -> None:
        count, self.count = self.count, 0
        if not sum(report):
            return
        with TURNS.to_draw():
            seeds = [each.initial_seed() for each in _generators()]
            states = [each.get_state().numpy() for each in _generators()]
            for transport in transports:
                ranks = all_gather_objects(transport, (seeds, count, states))
                _, count, states = max((x for x in ranks if x[0] == seeds), key=lambda x: x[1])
            for generator, state in zip(_generators(), states, strict=True):
                generator.set_state(torch.tensor(state, device="cpu"))


TURNS, DRAWS = _Turns(), _Draws()


class RankStream:
    """Inside, PyTorch's default generators give other numbers for each `position`."""

    def __init__(self, position: int) -> None:
        self._position = position
        self.has_drawn = False
        self._outside: dict[torch.Generator, Tensor] = {}
        self._fresh: dict[torch.Generator, Tensor] = {}
        self._turn: contextlib.AbstractContextManager[object] = _NO_TURN

    def __enter__(self) -> None:
        uncompiled(self._enter)()

    def __exit__(self, *_: object) -> None:
        uncompiled(self._exit)()

    @contextlib.contextmanager
    def left(self) -> Iterator[None]:
        """Inside, the generators are the script's again."""
        generators = [*filter(_is_on_a_stream, self._outside)]
        self._exchange(generators)
        try:
            yield
        finally:
            self._exchange(generators)
        DRAWS.count += not in_backward()

    def _enter(self) -> None:
        self._turn = TURNS.to_draw()
        self._turn.__enter__()
        for generator in _generators():
            if not _is_on_a_stream(generator):
                self._outside[generator] = outside = generator.get_state()
                # The CPU's generator uses only the lower half of a seed.
                seed = (fingerprint(outside) + self._position) % 2**32
                generator.manual_seed(_MARK << 32 | seed)
                self._fresh[generator] = generator.get_state()

    def _exit(self) -> None:
        for generator, outside in self._outside.items():
            if _is_on_a_stream(generator):  # or the model has seeded it, which lasts
                state = generator.get_state()
                self.has_drawn |= fingerprint(state) != fingerprint(self._fresh[generator])
                generator.set_state(outside)
        if self.has_drawn:
            for each in self._outside:
                torch.rand((), generator=each, device=each.device, dtype=torch.float32)
            DRAWS.count += not in_backward()
        self._turn.__exit__(None, None, None)

    def _exchange(self, generators: Sequence[torch.Generator]) -> None:
        for generator in generators:
            other, self._outside[generator] = self._outside[generator], generator.get_state()
            generator.set_state(other)


def _generators() -> list[torch.Generator]:
    # A generator cannot be read or seeded while a CUDA graph is being recorded.
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _is_on_a_stream(generator: torch.Generator) -> bool:
    return generator.initial_seed() >> 32 == _MARK
