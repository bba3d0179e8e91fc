"""This module stands in for `paddle.fluid.clip`."""

from oarlock.compat.layers.training.clip import *
from oarlock.compat.layers.training.clip import __all__ as __all__
