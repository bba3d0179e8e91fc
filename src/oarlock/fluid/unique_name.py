"""`paddle.fluid.unique_name`."""

from oarlock.program.static.names import *
from oarlock.program.static.names import __all__ as __all__
