"""This module stands in for `paddle.fluid.generator`."""

from oarlock.compat.generator import Generator

__all__ = ["Generator"]
