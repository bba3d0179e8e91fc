"""This module stands in for `paddle.framework.random`."""

from oarlock.base.random import seed

__all__ = ["seed"]
