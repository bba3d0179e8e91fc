"""`paddle.reader`."""

from oarlock.layers.readers import *
from oarlock.layers.readers import __all__ as __all__
