"""`paddle.fluid.clip`."""

from oarlock.layers.training.clip import *
from oarlock.layers.training.clip import __all__ as __all__
