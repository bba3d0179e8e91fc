"""`paddle.fluid.average`."""

from oarlock.layers.measures.metrics import WeightedAverage

__all__ = ["WeightedAverage"]
