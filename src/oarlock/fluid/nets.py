"""`paddle.fluid.nets`."""

from oarlock.layers.nets import *
from oarlock.layers.nets import __all__ as __all__
