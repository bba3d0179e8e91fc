"""Paddle first offered the data generators in this module."""

from oarlock.data.generators import MultiSlotDataGenerator, MultiSlotStringDataGenerator

__all__ = ["MultiSlotDataGenerator", "MultiSlotStringDataGenerator"]
