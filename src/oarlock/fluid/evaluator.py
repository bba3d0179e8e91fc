"""`paddle.fluid.evaluator`."""

from oarlock.layers.measures.evaluator import *
from oarlock.layers.measures.evaluator import __all__ as __all__
