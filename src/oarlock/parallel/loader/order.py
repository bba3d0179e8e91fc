"""The order of the batches, which all ranks must draw alike and a resumed job must draw again."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader


class Randomness:
    """A private copy of every random state that a sampler may use.

    The model's own use of randomness, which differs between ranks, then cannot change the order.
    The state is made of tensors, lists and numbers, so that any kind of checkpoint can hold it.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        owners = (
            loader,
            loader.sampler,
            loader.batch_sampler,
            getattr(loader.batch_sampler, "sampler", None),
        )
        own = [
            each
            for owner in owners
            if isinstance(each := getattr(owner, "generator", None), torch.Generator)
        ]
        self._generators = list(dict.fromkeys([torch.default_generator, *own]))
        self.state = self._capture()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        outside = self._capture()
        self._restore(self.state)
        try:
            yield
        finally:
            self.state = self._capture()
            self._restore(outside)

    def seed(self, seed: int) -> None:
        with self.in_force():
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def draw(self, source: Callable[[], Iterable[Any]], at_a_time: int) -> Iterator[Any]:
        """The items of `source()`, each made with this state in force."""
        with self.in_force():
            items = iter(source())
        while True:
            with self.in_force():
                drawn = list(itertools.islice(items, at_a_time))
            yield from drawn
            if len(drawn) < at_a_time:
                return

    def _capture(self) -> dict[str, Any]:
        version, words, gaussian = random.getstate()
        name, keys, *rest = np.random.get_state()
        return {
            "torch": [generator.get_state() for generator in self._generators],
            "python": [version, torch.tensor(words, device="cpu"), gaussian],
            "numpy": [name, torch.from_numpy(np.asarray(keys, np.int64)), *rest],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(self._generators, state["torch"], strict=True):
            generator.set_state(saved.cpu())
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words.tolist()), gaussian))
        name, keys, *rest = state["numpy"]
        np.random.set_state((name, keys.cpu().numpy().astype(np.uint32), *rest))
