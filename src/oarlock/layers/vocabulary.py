"""All of `fluid.layers`."""

from oarlock.layers import (
    arithmetic,
    control,
    creation,
    losses,
    manipulation,
    neural,
    recurrent,
    sequences,
)
from oarlock.layers.arithmetic import *
from oarlock.layers.control import *
from oarlock.layers.creation import *
from oarlock.layers.losses import *
from oarlock.layers.manipulation import *
from oarlock.layers.measures import operators
from oarlock.layers.measures.operators import *
from oarlock.layers.neural import *
from oarlock.layers.recurrent import *
from oarlock.layers.sequences import *
from oarlock.layers.training import decays
from oarlock.layers.training.decays import *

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
