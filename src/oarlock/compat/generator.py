"""This module has `fluid.Generator`."""

import torch

from oarlock.base.places import Place, to_device


class Generator(torch.Generator):
    """This is PyTorch's generator for a place, with Paddle's `random` method."""

    def __new__(cls, place: Place | str = "cpu") -> "Generator":
        return super().__new__(cls, to_device(place))  # type: ignore[call-arg]

    def __init__(self, place: Place | str = "cpu") -> None:
        pass

    def random(self) -> int:
        """Draw an integer of up to 63 bits, such as for a seed."""
        return int(torch.randint(2**63 - 1, (), generator=self, device=self.device))
