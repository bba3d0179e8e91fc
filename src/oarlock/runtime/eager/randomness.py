"""An eager step's random operators are seeded as a captured step's, and give the same masks."""

import contextlib
import math
from collections.abc import Iterator

import torch

from oarlock.base.random import draw_seed, forked
from oarlock.spmd.collectives import reseed, salt_of
from oarlock.spmd.placement import MeshCoordinate, Placements


class StepRandomness:
    """This seeds the draws of one step, at whose start the default generator was given `seed`."""

    def __init__(self, seed: int, coordinate: MeshCoordinate, device: torch.device) -> None:
        self._seed, self._coordinate, self._device = seed, coordinate, device
        #: Each draw is numbered under a value from the default generator, which checkpointing
        #: rewinds.
        self._numbers: dict[int, int] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @contextlib.contextmanager
    def seeded(self, placements: Placements) -> Iterator[None]:
        """Seed one operator whose result has these placements: shards differ, replicas agree."""
        self._count += 1
        is_models_seed = torch.initial_seed() != self._seed
        if is_models_seed and self._coordinate.copies(placements) == math.prod(
            self._coordinate.mesh
        ):
            yield
            return
        token = draw_seed()
        seed, number = token, 0
        if not is_models_seed:
            seed, number = self._seed, self._numbers.setdefault(token, len(self._numbers))
        with forked([self._device]):
            reseed(seed, salt_of(number, self._coordinate, placements), self._device)
            yield
