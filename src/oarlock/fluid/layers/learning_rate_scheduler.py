"""This module stands in for `paddle.fluid.layers.learning_rate_scheduler`."""

from oarlock.compat.layers.training.decays import *
from oarlock.compat.layers.training.decays import __all__ as __all__
from oarlock.compat.layers.training.decays import _decay_step_counter as _decay_step_counter
