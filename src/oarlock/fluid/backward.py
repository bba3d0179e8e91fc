"""This module stands in for `paddle.fluid.backward`."""

from oarlock.compat.layers.training.backward import *
from oarlock.compat.layers.training.backward import __all__ as __all__
