"""`paddle.fluid.metrics`."""

from oarlock.compat.layers.measures.metrics import *
from oarlock.compat.layers.measures.metrics import __all__ as __all__
