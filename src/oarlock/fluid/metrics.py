"""This module stands in for `paddle.fluid.metrics`."""

from oarlock.compat.layers.metrics.accumulators import *
from oarlock.compat.layers.metrics.accumulators import __all__ as __all__
