"""What old programs import from `paddle.fluid.contrib`."""

from oarlock.fluid.contrib import layers
from oarlock.layers.tables import sparse_embedding

__all__ = ["layers", "sparse_embedding"]
