"""Loading draws from random states, which the ranks must share and a checkpoint must hold."""

import contextlib
import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.base.words import excerpt
from oarlock.graph.guards.reachable import restore_state, state_of
from oarlock.parallel.fingerprints import digest_of
from oarlock.parallel.loader import threads
from oarlock.parallel.loader.references import references

Generator: TypeAlias = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


class GlobalState(NamedTuple):
    """This is the state of the global generators of PyTorch, Python and NumPy."""

    torch: Tensor
    python: Any
    numpy: Any

    @staticmethod
    def now() -> "GlobalState":
        of_torch, of_python, of_numpy = threads.generators_in_force()
        return GlobalState(of_torch.get_state(), of_python.getstate(), of_numpy.get_state())

    @staticmethod
    def of_script() -> "GlobalState":
        """Return the state of the real global generators, even on a thread that reads ahead."""
        return GlobalState(torch.get_rng_state(), random.getstate(), np.random.get_state())

    def restore(self) -> None:
        for generator, state in zip(threads.generators_in_force(), self, strict=True):
            restore_state(generator, state)

    def stored(self) -> dict[str, Any]:
        """Return it as tensors, lists and numbers, which any kind of checkpoint can hold."""
        (version, words, gaussian), (name, keys, *rest) = self.python, self.numpy
        return {
            "torch": [self.torch],
            "python": [version, torch.tensor(words, device="cpu"), gaussian],
            "numpy": [name, torch.from_numpy(np.asarray(keys, np.int64)), *rest],
        }

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> "GlobalState":
        (version, words, gaussian), (name, keys, *rest) = stored["python"], stored["numpy"]
        return GlobalState(
            stored["torch"][0].cpu(),
            (version, tuple(words.tolist()), gaussian),
            (name, keys.cpu().numpy().astype(np.uint32), *rest),
        )


class Randomness:
    """This object is a private copy of the global generators.

    The model's own use of them, which differs between ranks, then cannot change the batches.
    """

    def __init__(self, state: GlobalState) -> None:
        self.state = state

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with undisturbed([]):
            self.state.restore()
            try:
                yield
            finally:
                self.state = GlobalState.now()


def generators_in(roots: Mapping[str, Any]) -> dict[str, Generator]:
    """Return the generators that the roots keep for themselves, by path."""
    return {each.path: each.value for each in references(roots) if _is_own(each.value)}


def generator_states(roots: Mapping[str, Any]) -> str:
    """Return the states of the roots' own generators, as JSON."""
    states = {path: _stored(each) for path, each in generators_in(roots).items()}
    return json.dumps(states, default=np.ndarray.tolist)


def restore_generators(roots: Mapping[str, Any], states: str) -> None:
    saved = json.loads(states)
    for path, value, holder in list(references(roots)) if saved else ():
        if path not in saved:
            continue
        with reading_field(f"generator at {path}"):
            # Some make their generator when they are first called, as transformers' collators do.
            name = path.rpartition(".")[2]
            if value is None and name in getattr(holder, "__dict__", ()):
                setattr(holder, name, value := _new_generator(saved[path]))
            if _is_own(value):
                restore_state(value, _from_stored(*saved[path]))


@contextlib.contextmanager
def reading_field(name: str) -> Iterator[None]:
    """Turn any error in reading a stored field into one that names the field.

    Each library has its own errors for a state that it cannot take.
    """
    try:
        yield
    except Exception as error:
        raise ArgumentError(f"The loader's state has a damaged {name}: {excerpt(error)}") from None


def seed_for(*numbers: int) -> int:
    return digest_of(numbers) >> 1


def seed_all(seed: int, generators: Iterable[Generator]) -> None:
    """Seed these generators and the global ones.

    Each gets another seed, as several use the same algorithm.
    """
    for number, each in enumerate([*threads.generators_in_force(), *generators], seed):
        if isinstance(each, torch.Generator):
            each.manual_seed(number)
        elif isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(number).state
        else:
            each.seed(number % 2**32)


@contextlib.contextmanager
def undisturbed(generators: Sequence[Generator], owners: Iterable[Any] = ()) -> Iterator[None]:
    """This context restores the global generators, the given ones and the owners' attributes."""
    states = [state_of(each) for each in generators]
    dicts = (getattr(each, "__dict__", None) for each in owners)
    attributes = [(each, dict(each)) for each in dicts if isinstance(each, dict)]
    with threads.borrowed():
        outside = GlobalState.now()
        try:
            yield
        finally:
            outside.restore()
            for generator, state in zip(generators, states, strict=True):
                restore_state(generator, state)
            for now, before in attributes:
                now.clear()
                now.update(before)


def _is_own(value: Any) -> bool:
    is_stateless = isinstance(value, random.SystemRandom)
    return (
        isinstance(value, Generator) and not is_stateless and value not in threads.GLOBAL_GENERATORS
    )


def _stored(generator: Generator) -> list[Any]:
    state = state_of(generator)
    if isinstance(generator, torch.Generator):
        return ["torch", state.numpy().tobytes().hex()]
    if isinstance(generator, random.Random):
        return ["python", state]
    return ["numpy" if isinstance(generator, np.random.Generator) else "numpy.RandomState", state]


def _from_stored(kind: str, state: Any) -> Any:
    if kind == "torch":
        return torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
    return (state[0], tuple(state[1]), state[2]) if kind == "python" else state


def _new_generator(saved: Sequence[Any]) -> Generator:
    kind, state = saved
    if kind in ("torch", "python"):
        return torch.Generator() if kind == "torch" else random.Random()
    bits = getattr(np.random, state["bit_generator"])()
    return np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)
