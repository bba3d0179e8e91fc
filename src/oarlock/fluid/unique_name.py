"""This module stands in for `paddle.fluid.unique_name`."""

from oarlock.compat.graph.names import *
from oarlock.compat.graph.names import __all__ as __all__
