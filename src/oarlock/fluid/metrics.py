"""`paddle.fluid.metrics`."""

from oarlock.layers.measures.metrics import *
from oarlock.layers.measures.metrics import __all__ as __all__
