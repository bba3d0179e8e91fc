"""This module stands in for `paddle.fluid.average`."""

from oarlock.compat.layers.metrics.accumulators import WeightedAverage

__all__ = ["WeightedAverage"]
