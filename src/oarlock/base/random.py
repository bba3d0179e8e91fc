"""These functions seed and fork PyTorch's random generators."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import SupportsIndex

import torch

from oarlock.base.errors import ArgumentError, ArgumentTypeError


def seed(seed: SupportsIndex) -> torch.Generator:
    """Seed PyTorch's default generator on every device, and return the CPU's.

    Python's `random` and NumPy are left alone, as in Paddle.
    """
    if not isinstance(seed, SupportsIndex):
        raise ArgumentTypeError(f"A seed is an integer, not {seed!r}.")
    if not -(2**63) <= int(seed) < 2**64:
        raise ArgumentError(f"A seed must fit in 64 bits, and {seed} does not.")
    return torch.manual_seed(seed)


def draw_seed() -> int:
    """Draw a seed from the CPU's default generator."""
    return int(torch.randint(2**62, (), device="cpu"))


def default_generator_of(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def seed_only(devices: Iterable[torch.device], seed: int) -> None:
    """Seed the generators of the CPU and these devices. `torch.manual_seed` reaches every GPU."""
    for generator in {torch.default_generator, *map(default_generator_of, devices)}:
        generator.manual_seed(seed)


def forked(devices: Iterable[torch.device], enabled: bool = True) -> AbstractContextManager[None]:
    """This context manager restores the generators of the CPU and these devices when it ends."""
    return torch.random.fork_rng([each for each in devices if each.type == "cuda"], enabled)
