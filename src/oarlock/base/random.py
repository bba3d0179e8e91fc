"""Seeds."""

from typing import SupportsIndex

import torch

from oarlock.base.errors import ArgumentError, ArgumentTypeError


def seed(seed: SupportsIndex) -> torch.Generator:
    """Seeds PyTorch's default generator on every device, and returns the CPU's.

    Python's `random` and NumPy are left alone, as in Paddle.
    """
    if not isinstance(seed, SupportsIndex):
        raise ArgumentTypeError(f"A seed is an integer, not {seed!r}.")
    if not -(2**63) <= int(seed) < 2**64:
        raise ArgumentError(f"A seed must fit in 64 bits, and {seed} does not.")
    return torch.manual_seed(seed)
