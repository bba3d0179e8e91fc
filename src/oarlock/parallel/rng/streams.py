"""Each rank gets a stream of random numbers for its own samples; all other draws stay alike.

A rank's stream is seeded from the state of the script's generator. That generator then advances by
one draw, however much the rank has drawn. It therefore holds all the random state: seeding it
repeats a run, a checkpoint resumes it, and activation checkpointing rewinds it.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oarlock.base._torch import in_backward, uncompiled
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.transport import Transport
from oarlock.parallel.fingerprints import fingerprint

#: A generator is on a rank's stream if the upper half of its seed has this value.
_MARK = 0x6F61726C


class _DrawCounter:
    """The counter keeps the script's generator in step on a rank that drew less than the others.

    That happens when a rank has no samples, for example, and skips the model.
    """

    def __init__(self) -> None:
        #: This grows whenever a model advances that generator, and is reset by each average.
        self.count = 0

    def report(self) -> list[int]:
        """Return two numbers, whose maxima over the ranks `catch_up` takes."""
        return [self.count, -self.count]

    def catch_up(self, report: Sequence[int], *transports: Transport) -> None:
        """If the counts differ, ranks that were seeded alike adopt the most advanced state."""
        count, self.count = self.count, 0
        if not sum(report):
            return
        seeds = [each.initial_seed() for each in _generators()]
        states = [each.get_state().numpy() for each in _generators()]
        for transport in transports:
            ranks = all_gather_objects(transport, (seeds, count, states))
            _, count, states = max((x for x in ranks if x[0] == seeds), key=lambda x: x[1])
        for generator, state in zip(_generators(), states, strict=True):
            generator.set_state(torch.tensor(state, device="cpu"))


DRAWS = _DrawCounter()


class RankStream:
    """Inside this context, PyTorch's default generators give each `position` other numbers."""

    def __init__(self, position: int) -> None:
        self._position = position
        self.has_drawn, self.shared_draws = False, 0
        self._outside: dict[torch.Generator, Tensor] = {}
        self._fresh: dict[torch.Generator, Tensor] = {}

    def __enter__(self) -> None:
        uncompiled(self._enter)()

    def __exit__(self, *_: object) -> None:
        uncompiled(self._exit)()

    @contextlib.contextmanager
    def suspended(self, numel: int) -> Iterator[None]:
        """This context restores the script's generators, for one shared draw of `numel` numbers."""
        generators = [*filter(_is_on_a_stream, self._outside)]
        before = [fingerprint(self._outside[each]) for each in generators]
        self._swap(generators)
        try:
            yield
        finally:
            self._swap(generators)
        if before != [fingerprint(self._outside[each]) for each in generators]:
            self.shared_draws += 1
            # Draws of unequal sizes also leave the ranks out of step.
            DRAWS.count += 0 if in_backward() else 1 + numel % 251

    def _enter(self) -> None:
        for generator in _generators():
            if not _is_on_a_stream(generator):
                self._outside[generator] = outside = generator.get_state()
                # The CPU's generator uses only the lower half of a seed.
                seed = (fingerprint(outside) + self._position) % 2**32
                generator.manual_seed(_MARK << 32 | seed)
                self._fresh[generator] = generator.get_state()

    def _exit(self) -> None:
        for generator, outside in self._outside.items():
            if _is_on_a_stream(generator):  # Otherwise the model has seeded it, which must last.
                state = generator.get_state()
                self.has_drawn |= fingerprint(state) != fingerprint(self._fresh[generator])
                generator.set_state(outside)
        if self.has_drawn:
            for each in self._outside:
                torch.rand((), generator=each, device=each.device, dtype=torch.float32)
            DRAWS.count += not in_backward()

    def _swap(self, generators: Sequence[torch.Generator]) -> None:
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
