"""This module stands in for `paddle.fluid.layers.ops`, which has the activations."""

from oarlock.compat.layers.arithmetic import *
from oarlock.compat.layers.arithmetic import __all__ as __all__
