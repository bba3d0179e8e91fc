"""This module stands in for `paddle.fluid.profiler`."""

from oarlock.compat.executor.profiler import *
from oarlock.compat.executor.profiler import __all__ as __all__
