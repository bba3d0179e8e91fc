"""This module gathers everything that `fluid.layers` exports."""

from oarlock.compat.layers import (
    arithmetic,
    control,
    creation,
    losses,
    manipulation,
    neural,
    recurrent,
    sequences,
)
from oarlock.compat.layers.arithmetic import *
from oarlock.compat.layers.control import *
from oarlock.compat.layers.creation import *
from oarlock.compat.layers.losses import *
from oarlock.compat.layers.manipulation import *
from oarlock.compat.layers.metrics import operators
from oarlock.compat.layers.metrics.operators import *
from oarlock.compat.layers.neural import *
from oarlock.compat.layers.recurrent import *
from oarlock.compat.layers.sequences import *
from oarlock.compat.layers.training import decays
from oarlock.compat.layers.training.decays import *

_PARTS = (
    arithmetic,
    control,
    creation,
    decays,
    losses,
    manipulation,
    neural,
    operators,
    recurrent,
    sequences,
)
__all__ = sorted(name for each in _PARTS for name in each.__all__)
