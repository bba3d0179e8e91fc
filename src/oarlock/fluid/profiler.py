"""`paddle.fluid.profiler`."""

from oarlock.engine.static.profiler import *
from oarlock.engine.static.profiler import __all__ as __all__
