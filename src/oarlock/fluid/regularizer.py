"""This module stands in for `paddle.fluid.regularizer`."""

from oarlock.compat.layers.training.regularizer import *
from oarlock.compat.layers.training.regularizer import __all__ as __all__
