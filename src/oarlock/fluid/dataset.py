"""This module stands in for `paddle.fluid.dataset`."""

from oarlock.data.box import BoxPSDataset
from oarlock.data.dataset import QueueDataset
from oarlock.data.factory import DatasetFactory
from oarlock.data.in_memory import InMemoryDataset

__all__ = ["BoxPSDataset", "DatasetFactory", "InMemoryDataset", "QueueDataset"]
