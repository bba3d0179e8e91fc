"""`paddle.reader`."""

from oarlock.compat.layers.readers import *
from oarlock.compat.layers.readers import __all__ as __all__
