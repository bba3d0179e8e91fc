"""Paddle first offered `sparse_embedding` in this module."""

from oarlock.compat.layers.tables import sparse_embedding

__all__ = ["sparse_embedding"]
