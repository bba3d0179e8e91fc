"""This module stands in for `paddle.fluid.nets`."""

from oarlock.compat.layers.nets import *
from oarlock.compat.layers.nets import __all__ as __all__
