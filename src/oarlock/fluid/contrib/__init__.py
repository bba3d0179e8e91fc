"""This module has what Paddle's scripts import from `paddle.fluid.contrib`."""

from oarlock.compat.layers.tables import sparse_embedding
from oarlock.fluid.contrib import layers

__all__ = ["layers", "sparse_embedding"]
