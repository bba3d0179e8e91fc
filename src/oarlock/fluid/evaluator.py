"""`paddle.fluid.evaluator`."""

from oarlock.compat.layers.measures.evaluator import *
from oarlock.compat.layers.measures.evaluator import __all__ as __all__
