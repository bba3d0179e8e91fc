"""`paddle.fluid.optimizer`."""

from oarlock.layers.training.optimizers import *
from oarlock.layers.training.optimizers import __all__ as __all__
