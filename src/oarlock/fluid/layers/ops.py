"""`paddle.fluid.layers.ops`: the activations, among the other elementwise operators."""

from oarlock.compat.layers.arithmetic import *
from oarlock.compat.layers.arithmetic import __all__ as __all__
