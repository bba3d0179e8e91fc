"""`paddle.fluid.average`."""

from oarlock.compat.layers.measures.metrics import WeightedAverage

__all__ = ["WeightedAverage"]
