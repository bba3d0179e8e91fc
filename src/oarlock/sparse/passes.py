"""During a `BoxPSDataset`'s pass, the rows that it needs are cached on this worker's device."""

from collections.abc import Mapping

from torch import Tensor

from oarlock.base.environment import ParallelEnv
from oarlock.sparse.client import SHARED_TABLES
from oarlock.sparse.ids import distinct


def begin(ids_by_slot: Mapping[str, Tensor]) -> None:
    """Fill the caches.

    A dataset cannot know which table reads which slot, so each table is asked for all ids.
    """
    caches = [each.cache_on(ParallelEnv().device) for each in list(SHARED_TABLES)]
    for ids in ids_by_slot.values():
        ids, _ = distinct(ids)
        for cache in caches:
            cache.prefetch(ids)


def end() -> None:
    for each in list(SHARED_TABLES):
        each.drop_cache()
