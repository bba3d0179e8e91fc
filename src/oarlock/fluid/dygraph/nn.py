"""This module stands in for `paddle.fluid.dygraph.nn`."""

from oarlock.compat.layers.eager.nn import *
from oarlock.compat.layers.eager.nn import __all__ as __all__
