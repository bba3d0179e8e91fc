"""Seeds."""

from typing import SupportsIndex

import torch

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.base.places import Place, to_device


def seed(seed: SupportsIndex) -> torch.Generator:
    """Seeds PyTorch's default generator on every device, and returns the CPU's.

    Python's `random` and NumPy are left alone, as in Paddle.
    """
    if not isinstance(seed, SupportsIndex):
        raise ArgumentTypeError(f"A seed is an integer, not {seed!r}.")
    if not -(2**63) <= int(seed) < 2**64:
        raise ArgumentError(f"A seed must fit in 64 bits, and {seed} does not.")
    return torch.manual_seed(seed)


class Generator(torch.Generator):
    """PyTorch's, for a place, with Paddle's `random`."""

    def __new__(cls, place: Place | str = "cpu") -> "Generator":
        return super().__new__(cls, to_device(place))  # type: ignore[call-arg]

    def __init__(self, place: Place | str = "cpu") -> None:
        pass

    def random(self) -> int:
        return int(torch.randint(2**63 - 1, (), generator=self, device=self.device))
