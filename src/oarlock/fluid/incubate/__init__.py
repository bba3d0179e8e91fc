"""This module has what Paddle's scripts import from `paddle.fluid.incubate`."""

from oarlock.distributed import fleet
from oarlock.fluid.incubate import data_generator

__all__ = ["data_generator", "fleet"]
