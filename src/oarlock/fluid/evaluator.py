"""This module stands in for `paddle.fluid.evaluator`."""

from oarlock.compat.layers.metrics.evaluator import *
from oarlock.compat.layers.metrics.evaluator import __all__ as __all__
