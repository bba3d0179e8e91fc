"""`paddle.fluid.backward`."""

from oarlock.layers.training.backward import *
from oarlock.layers.training.backward import __all__ as __all__
