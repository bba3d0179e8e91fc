"""This module makes datasets by name."""

from oarlock.base.errors import unknown_name
from oarlock.data.box import BoxPSDataset
from oarlock.data.dataset import Dataset, QueueDataset
from oarlock.data.in_memory import InMemoryDataset

_DATASETS: dict[str, type[Dataset]] = {
    "QueueDataset": QueueDataset,
    "InMemoryDataset": InMemoryDataset,
    "BoxPSDataset": BoxPSDataset,
}


class DatasetFactory:
    """Scripts for fluid make their datasets with this factory."""

    def create_dataset(self, datafeed_class: str = "QueueDataset") -> Dataset:
        """Return a new "QueueDataset", "InMemoryDataset" or "BoxPSDataset"."""
        if datafeed_class not in _DATASETS:
            raise unknown_name("dataset", str(datafeed_class), _DATASETS)
        return _DATASETS[datafeed_class]()
