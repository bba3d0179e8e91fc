"""Each rank gets a stream of random numbers for its own samples; all other draws stay alike.

A rank's stream is seeded from the state of the script's generator. That generator then advances by
one draw, however much the rank has drawn. It therefore holds all the random state: seeding it
repeats a run, a checkpoint resumes it, and activation checkpointing rewinds it.
"""

import contextlib
import itertools
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from oarlock.base._torch import in_backward, uncompiled
from oarlock.base.errors import UsageError
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.transport import Transport
from oarlock.parallel._torch import ignoring_overrides
from oarlock.parallel.fingerprints import fingerprint
from oarlock.parallel.rng.functions import undecidable

#: A generator is on a rank's stream if the upper half of its seed has this value.
_MARK = 0x6F61726C
_MOST_NOTED = 256

States: TypeAlias = list[Tensor]


class _ThreadState(threading.local):
    #: This is the stream that the default generators are on.
    stream: "RankStream | None" = None
    #: Inside `rng_state`, this is whether the script has said that its draws are per sample.
    told: bool | None = None


NOW = _ThreadState()


class _DrawCounter:
    """The counter keeps the script's generator in step on a rank that drew less than the others.

    That happens when a rank has no samples, for example, and skips the model.
    """

    def __init__(self) -> None:
        #: This grows whenever a model advances that generator, and is reset by each average.
        self.count = 0
        #: These are the lines and sizes of the shared draws since then.
        self._shared: list[tuple[str, int]] = []

    def reset(self) -> None:
        self.count, self._shared = 0, []

    def note_shared(self, line: str, numel: int) -> None:
        self.count += 1 + numel % 251  # Draws of unequal sizes also leave the ranks out of step.
        if len(self._shared) < _MOST_NOTED:
            self._shared.append((line, numel))

    def report(self) -> list[int]:
        """Return two numbers, whose maxima over the ranks `catch_up` takes."""
        return [self.count, -self.count]

    def catch_up(self, report: Sequence[int], *transports: Transport) -> None:
        """If the counts differ, ranks that were seeded alike adopt the most advanced state."""
        count, shared = self.count, self._shared
        self.reset()
        if not sum(report):
            return
        seeds = [each.initial_seed() for each in _generators()]
        latest = [each.numpy() for each in states()]
        for transport in transports:
            gathered = all_gather_objects(transport, (seeds, count, latest, shared))
            alike = [each for each in gathered if each[0] == seeds]
            _refuse_unequal_sizes([each[3] for each in alike])
            _, count, latest, shared = max(alike, key=lambda each: each[1])
        restore([torch.tensor(each, device="cpu") for each in latest])


def _refuse_unequal_sizes(by_rank: Sequence[list[tuple[str, int]]]) -> None:
    """After a draw whose size differs between ranks, their later draws differ too."""
    for first, second in itertools.combinations({tuple(each[:-1]) for each in by_rank}, 2):
        for (line, size), (other_line, other_size) in zip(first, second, strict=False):
            if line != other_line:
                break
            if size != other_size:
                raise undecidable(line, "has another size on each rank, and shared draws follow it")


DRAWS = _DrawCounter()


class RankStream:
    """Inside this context, PyTorch's default generators give each `position` other numbers."""

    def __init__(self, position: int) -> None:
        self._position = position
        self.has_drawn, self.shared_draws = False, 0
        self._outside: dict[torch.Generator, Tensor] = {}
        #: While the stream's state has this digest, the rank has drawn nothing of its own.
        self._unused = 0
        self._enclosing: RankStream | None = None

    def __enter__(self) -> None:
        uncompiled(self._enter)()

    def __exit__(self, *_: object) -> None:
        uncompiled(self._exit)()

    @contextlib.contextmanager
    def suspended(self, line: str, numel: int) -> Iterator[None]:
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
            if not in_backward():
                DRAWS.note_shared(line, numel)

    def take_back(self, before: int, after: int) -> None:
        """Do not count the draw between these two digests as one that the rank has made."""
        self._unused = after if self._unused == before else self._unused

    def _enter(self) -> None:
        for generator in _generators():
            if not _is_on_a_stream(generator):
                self._outside[generator] = outside = generator.get_state()
                # The CPU's generator uses only the lower half of a seed.
                seed = (fingerprint(outside) + self._position) % 2**32
                generator.manual_seed(_MARK << 32 | seed)
        if self._outside:
            self._enclosing, NOW.stream, self._unused = NOW.stream, self, digest()

    def _exit(self) -> None:
        if not self._outside:
            return
        NOW.stream = self._enclosing
        # A generator that is off the stream has been seeded by the model, which must last.
        on_stream = [*filter(_is_on_a_stream, self._outside)]
        self.has_drawn = len(on_stream) == len(self._outside) and digest() != self._unused
        for generator in on_stream:
            generator.set_state(self._outside[generator])
        if self.has_drawn:
            with ignoring_overrides():
                for each in self._outside:
                    torch.rand((), generator=each, device=each.device, dtype=torch.float32)
            DRAWS.count += not in_backward()

    def _swap(self, generators: Sequence[torch.Generator]) -> None:
        for generator in generators:
            other, self._outside[generator] = self._outside[generator], generator.get_state()
            generator.set_state(other)


def states() -> States:
    return [each.get_state() for each in _generators()]


def restore(saved: States) -> None:
    for generator, state in zip(_generators(), saved, strict=False):
        generator.set_state(state)


def digest(saved: States | None = None) -> int:
    """Hash these states of the default generators, or their present ones."""
    with ignoring_overrides():
        return sum(map(fingerprint, states() if saved is None else saved))


def is_in_checkpoint(of_model: bool) -> bool:
    """Return whether backward will run the caller again, but without the wrapper around it."""
    is_inside = False
    for frame, _ in traceback.walk_stack(None):
        is_inside |= frame.f_code.co_qualname in ("checkpoint", "CheckpointFunction.forward")
        if frame.f_code.co_qualname == "Wrapper.forward":
            return is_inside
    return is_inside and not of_model


def shared_in_checkpoint(function: str) -> UsageError:
    return UsageError(
        f"The model calls {function} once for the whole batch inside an activation checkpoint, "
        "where the ranks cannot share the draw. Draw it outside the checkpointed function, and "
        "pass it in."
    )


def _generators() -> list[torch.Generator]:
    # A generator cannot be read or seeded while a CUDA graph is being recorded.
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _is_on_a_stream(generator: torch.Generator) -> bool:
    return generator.initial_seed() >> 32 == _MARK
