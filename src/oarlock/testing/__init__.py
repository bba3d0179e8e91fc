"""These tools test distributed code with real processes."""

from oarlock.testing.ranks import Ranks

__all__ = ["Ranks"]
