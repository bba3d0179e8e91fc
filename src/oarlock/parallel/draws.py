"""Gives each rank random numbers of its own for its own samples, and leaves the script's alike.

A rank's stream is seeded from the state of the script's generator, which then moves on by one draw,
however much the rank has drawn. So that generator holds all the state that there is: seeding it
repeats a run, a checkpoint resumes it, and activation checkpointing rewinds it.
"""

import threading
import weakref

import torch
from torch import nn

from oarlock.base._torch import in_backward, uncompiled
from oarlock.parallel.fingerprints import fingerprint

#: The upper half of each stream's seed, by which a generator is known to be on one.
_MARK = 0x6F61726C

#: Those that read a loader ahead. They too exchange the state of the CPU's generator.
READING_THREADS = weakref.WeakSet[threading.Thread]()


class _Draws:
    """Keeps the script's generator in step on a rank that drew less: it had no samples, say."""

    def __init__(self) -> None:
        #: The streams that have been drawn from in training, since the last average.
        self.count = 0

    def catch_up(self, most: int) -> None:
        for _ in range(most - self.count):
            _advance(_generators())
        self.count = 0


DRAWS = _Draws()


class RankStream:
    """Inside, PyTorch's default generators give other numbers for each `position`.

    While a thread reads ahead, the CPU's generator is left to it if `model` has no dropout layer.
    """

    def __init__(self, position: int, model: nn.Module | None = None) -> None:
        self._position, self._model = position, model
        self._states: list[tuple[torch.Generator, torch.Tensor, torch.Tensor]] = []

    def __enter__(self) -> None:
        uncompiled(self._enter)()

    def __exit__(self, *_: object) -> None:
        uncompiled(self._exit)()

    def _enter(self) -> None:
        is_left = READING_THREADS and self._model is not None and _is_left_to_thread(self._model)
        for generator in _generators()[1 if is_left else 0 :]:
            if not _is_on_a_stream(generator):
                outside = generator.get_state()
                # The CPU's generator uses only the lower half of a seed.
                seed = (fingerprint(outside) + self._position) % 2**32
                generator.manual_seed(_MARK << 32 | seed)
                self._states.append((generator, outside, generator.get_state()))

    def _exit(self) -> None:
        has_drawn = False
        for generator, outside, fresh in self._states:
            if _is_on_a_stream(generator):  # or the model has seeded it, which lasts
                has_drawn |= fingerprint(generator.get_state()) != fingerprint(fresh)
                generator.set_state(outside)
        if has_drawn:
            _advance([generator for generator, *_ in self._states])
            if torch.is_grad_enabled() and not in_backward():
                DRAWS.count += 1


def _generators() -> list[torch.Generator]:
    # A generator cannot be read or seeded while a CUDA graph is being recorded.
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _is_left_to_thread(model: nn.Module) -> bool:
    layers = (x for x in model.modules() if type(x).__module__ == nn.Dropout.__module__)
    drops = any(each.training and each.p for each in layers)
    return not drops and any(each.is_alive() for each in list(READING_THREADS))


def _is_on_a_stream(generator: torch.Generator) -> bool:
    return generator.initial_seed() >> 32 == _MARK


def _advance(generators: list[torch.Generator]) -> None:
    for each in generators:
        torch.rand((), generator=each, device=each.device, dtype=torch.float32)
