"""`paddle.fluid.regularizer`."""

from oarlock.layers.training.regularizer import *
from oarlock.layers.training.regularizer import __all__ as __all__
