"""This module stands in for `paddle.reader`."""

from oarlock.compat.readers import *
from oarlock.compat.readers import __all__ as __all__
