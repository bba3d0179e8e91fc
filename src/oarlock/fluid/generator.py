"""`paddle.fluid.generator`."""

from oarlock.base.random import Generator

__all__ = ["Generator"]
