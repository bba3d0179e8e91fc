"""This module stands in for `paddle.fluid.layers`."""

from oarlock.base.left_out import explaining as _explaining
from oarlock.compat.layers.exports import *
from oarlock.compat.layers.exports import __all__ as __all__
from oarlock.fluid.layers import learning_rate_scheduler as learning_rate_scheduler
from oarlock.fluid.layers import ops as ops

__getattr__ = _explaining(__name__, __all__, "PyTorch's functions and modules take variables too.")
