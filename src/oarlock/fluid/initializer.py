"""`paddle.fluid.initializer`."""

from oarlock.layers.initializer import *
from oarlock.layers.initializer import __all__ as __all__
