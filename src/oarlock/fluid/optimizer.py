"""This module stands in for `paddle.fluid.optimizer`."""

from oarlock.base.left_out import explaining as _explaining
from oarlock.compat.layers.training.optimizers import *
from oarlock.compat.layers.training.optimizers import __all__ as __all__

__getattr__ = _explaining(
    __name__, __all__, "An update can be built from append_backward and assign."
)
