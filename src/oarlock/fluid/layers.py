"""`paddle.fluid.layers`."""

from oarlock.layers.vocabulary import *
from oarlock.layers.vocabulary import __all__ as __all__
