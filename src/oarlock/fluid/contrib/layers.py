"""The first home of `sparse_embedding`."""

from oarlock.compat.layers.tables import sparse_embedding

__all__ = ["sparse_embedding"]
