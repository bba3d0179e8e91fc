"""This module stands in for `paddle.fluid.initializer`."""

from oarlock.compat.layers.initializer import *
from oarlock.compat.layers.initializer import __all__ as __all__
