"""`paddle.fluid.layers.ops`: the activations, among the other elementwise operators."""

from oarlock.layers.arithmetic import *
from oarlock.layers.arithmetic import __all__ as __all__
