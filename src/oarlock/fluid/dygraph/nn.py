"""`paddle.fluid.dygraph.nn`."""

from oarlock.layers.eager.nn import *
from oarlock.layers.eager.nn import __all__ as __all__
