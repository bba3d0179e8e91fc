"""This module has the dataset that supports passes and page views."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from oarlock.base.errors import ArgumentError, UsageError
from oarlock.data import page_views, shuffling
from oarlock.data.batches import Batch, batch_sizes, batches_of
from oarlock.data.columns import Examples, SlotColumn, count_of, rearrange
from oarlock.data.in_memory import InMemoryDataset, random_generator
from oarlock.data.layout import LOG_KEY
from oarlock.data.settings import BoxSettings
from oarlock.sparse import passes

_UPDATE, _JOIN = 0, 1


class BoxPSDataset(InMemoryDataset):
    """This `InMemoryDataset` caches a pass's rows on the worker, and can batch page views."""

    _FEED = "PaddleBoxDataFeed"
    _settings: BoxSettings = BoxSettings()
    _phase = _JOIN
    _is_grouped = False
    _is_in_pass = False

    def _batches(self) -> Iterator[Batch]:
        if not (self._is_grouped and self._phase == _JOIN):
            return super()._batches()
        return self._page_view_batches(dict(self._loaded()), self._page_view_sizes())

    def begin_pass(self) -> None:
        """Bring the rows of the loaded examples' ids from the job's tables to this device."""
        if self._is_in_pass:
            raise UsageError("A pass has begun already. Call end_pass first.")
        examples = self._loaded()
        names = [slot.name for slot in self.slots if not slot.dtype.is_floating_point]
        passes.begin({name: torch.from_numpy(examples[name].rows).flatten() for name in names})
        self._is_in_pass = True

    def end_pass(self, need_save_delta: bool = False) -> None:
        """Write the rows back. A checkpoint holds whole tables, so no delta is kept."""
        if not self._is_in_pass:
            raise UsageError("No pass has begun. Call begin_pass first.")
        self._is_in_pass = False
        passes.end()

    def preprocess_instance(self) -> None:
        """Shuffle the examples.

        With `enable_pv_merge`, batches are then made of whole page views.
        """
        settings, _ = self._settings, self._loaded()
        if settings.enable_pv_merge and not settings.parse_logkey:
            raise UsageError("enable_pv_merge needs parse_logkey=True, set before loading.")
        self._is_grouped = settings.enable_pv_merge
        self.local_shuffle()

    def postprocess_instance(self) -> None:
        """Break the page views up, and shuffle their examples."""
        self._is_grouped = False
        self.local_shuffle()

    def get_pv_data_size(self) -> int:
        """Return the number of page views that `preprocess_instance` has made."""
        return len(self._page_view_sizes()) if self._is_grouped else 0

    def set_current_phase(self, current_phase: int) -> None:
        """Set the phase.

        Phase 1 batches page views, if there are any, and phase 0 batches examples.
        """
        if current_phase not in (_UPDATE, _JOIN):
            raise ArgumentError(f"The phase is 1 (join) or 0 (update), not {current_phase!r}.")
        self._phase = current_phase

    def set_rank_offset(self, rank_offset: str) -> None:
        """Name the int32 `[examples, 7]` of ranks that each batch of page views gets."""
        self._change(rank_offset=rank_offset)

    def set_pv_batch_size(self, pv_batch_size: int) -> None:
        """Set how many page views a batch has in phase 1."""
        self._change(pv_batch_size=pv_batch_size)

    def set_parse_logkey(self, parse_logkey: bool) -> None:
        """Set whether a line has `1 <key>` before its slots, with its channel, rank and search."""
        self._change(parse_logkey=parse_logkey)

    def set_merge_by_sid(self, merge_by_sid: bool) -> None:
        """Set whether a page view has all examples of its search, or just one."""
        self._change(merge_by_sid=merge_by_sid)

    def set_enable_pv_merge(self, enable_pv_merge: bool) -> None:
        """Set whether `preprocess_instance` groups the examples into page views."""
        self._change(enable_pv_merge=enable_pv_merge)

    def release_memory(self) -> None:
        super().release_memory()
        self._is_grouped = False

    def _change(self, **changes: Any) -> None:
        if self._is_grouped and self._settings.changed(**changes).merge_by_sid != self._by_search:
            raise UsageError("Page views have been made. Call postprocess_instance first.")
        super()._change(**changes)

    @property
    def _by_search(self) -> bool:
        """Return whether a page view is a whole search. Otherwise it is a single example."""
        return self._settings.merge_by_sid

    def _leading_words(self) -> tuple[str, ...]:
        return super()._leading_words() + (LOG_KEY,) * self._settings.parse_logkey

    def _add(self, examples: Examples) -> None:
        super()._add(examples)
        if self._is_grouped:
            self.local_shuffle()

    def _shuffle(self, examples: Examples) -> None:
        if self._is_grouped and self._by_search:
            rearrange(examples, page_views.shuffled_together(examples[LOG_KEY], random_generator()))
        else:
            super()._shuffle(examples)

    def _destinations(self, examples: Examples) -> np.ndarray:
        if self._by_search and LOG_KEY in examples:
            return shuffling.by_key(page_views.search_hashes(examples[LOG_KEY]))
        return super()._destinations(examples)

    def _page_view_sizes(self) -> np.ndarray:
        examples = self._loaded()
        if self._by_search:
            return page_views.sizes(examples[LOG_KEY])
        return np.ones(count_of(examples), np.int64)

    def _page_view_batches(self, examples: Examples, view_sizes: np.ndarray) -> Iterator[Batch]:
        counts = batch_sizes(len(view_sizes), self._settings.pv_batch_size)
        views = [each.rows for each in SlotColumn(view_sizes).split(counts)]
        sizes = [int(each.sum()) for each in views]
        batches, keys = batches_of(examples, self.slots, sizes), examples[LOG_KEY].split(sizes)
        for batch, its_keys, its_views in zip(batches, keys, views, strict=True):
            if name := self._settings.rank_offset:
                batch[name] = torch.from_numpy(page_views.rank_offsets(its_keys, its_views))
            yield batch
