"""This module has the dataset that holds its examples, and so can shuffle them."""

import contextlib
import datetime
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from oarlock.base.eager import as_list
from oarlock.base.errors import ArgumentError, UsageError, unknown_name
from oarlock.comm.world import get_rank, get_world_size
from oarlock.data import merging, reading, shuffling
from oarlock.data.batches import Batch, batch_sizes, batches_of
from oarlock.data.columns import Examples, count_of, joined, rearrange
from oarlock.data.dataset import Dataset
from oarlock.data.layout import CONTENT, INS_ID, LineFormat
from oarlock.data.settings import MemorySettings

#: This prefix on a slot's name keeps its column as it was before `slots_shuffle`.
_UNSCRAMBLED = "@unscrambled "


def random_generator() -> np.random.Generator:
    """Return a generator that follows from PyTorch's seed, and differs between ranks with the same
    seed.
    """
    return np.random.default_rng([int(torch.randint(2**62, (), device="cpu")), get_rank()])


class InMemoryDataset(Dataset):
    """This dataset reads its files once, in `load_into_memory`.

    Zeros are dropped from sparse slots.
    """

    _FEED = "MultiSlotInMemoryDataFeed"
    _settings: MemorySettings = MemorySettings()
    _examples: Examples | None = None
    _preloading: Future[Examples] | None = None

    def _batches(self) -> Iterator[Batch]:
        examples = self._loaded()
        sizes = batch_sizes(count_of(examples), self.batch_size)
        return batches_of(dict(examples), self.slots, sizes)

    def update_settings(self, **settings: Any) -> None:
        """Change only the settings that are given."""
        self._change(**settings)

    _init_distributed_settings = update_settings

    def set_queue_num(self, queue_num: int) -> None:
        """Accept this setting of Paddle's, which cannot change a result."""
        self._change(queue_num=queue_num)

    def set_parse_ins_id(self, parse_ins_id: bool) -> None:
        """Set whether a line begins with `1 <id>`, by which lines can be merged."""
        self._change(parse_ins_id=parse_ins_id)

    def set_parse_content(self, parse_content: bool) -> None:
        """Set whether a line has `1 <word>` before its slots, which is skipped."""
        self._change(parse_content=parse_content)

    def set_merge_by_lineid(self, merge_size: int = 2) -> None:
        """Make `global_shuffle` join the `merge_size` lines of each id into one example."""
        self._change(merge_size=merge_size)

    def set_fea_eval(self, record_candidate_size: int, fea_eval: bool = True) -> None:
        """Allow `slots_shuffle`. `record_candidate_size` cannot change a result."""
        self._change(candidate_size=record_candidate_size, fea_eval=fea_eval)

    def set_fleet_send_batch_size(self, fleet_send_batch_size: int = 1024) -> None:
        """Accept this setting of Paddle's, which cannot change a result."""
        self._change(fleet_send_batch_size=fleet_send_batch_size)

    def set_fleet_send_sleep_seconds(self, fleet_send_sleep_seconds: float = 0) -> None:
        """Accept this setting of Paddle's, which cannot change a result."""
        self._change(fleet_send_sleep_seconds=fleet_send_sleep_seconds)

    def set_date(self, date: str) -> None:
        """Check the date, and do nothing else: no table here depends on the calendar."""
        with contextlib.suppress(TypeError, ValueError):
            if re.fullmatch(r"\d{8}", date) and datetime.date.fromisoformat(date):
                return
        raise ArgumentError(f"A date is written YYYYMMDD, such as '20240131', not {date!r}.")

    def load_into_memory(self, is_shuffle: bool = False) -> None:
        """Add the files' examples to those that it holds."""
        self._refuse_while_preloading()
        self._add(reading.load(self._sources(), self._layout(), self.thread_num))
        if is_shuffle:
            self.local_shuffle()

    def preload_into_memory(self, thread_num: int | None = None) -> None:
        """Load in the background, until `wait_preload_done`."""
        self._refuse_while_preloading()
        threads = self._settings.changed(thread_num=thread_num or self.thread_num).thread_num
        background = ThreadPoolExecutor(1, "oarlock preloads")
        self._preloading = background.submit(reading.load, self._sources(), self._layout(), threads)
        background.shutdown(wait=False)

    def wait_preload_done(self) -> None:
        """Wait for `preload_into_memory`, and add its examples or raises its error."""
        if self._preloading is None:
            raise UsageError("Nothing is being preloaded. Call preload_into_memory first.")
        preloading, self._preloading = self._preloading, None
        self._add(preloading.result())

    def release_memory(self) -> None:
        """Release the examples that it holds. Those that are being preloaded are not affected."""
        self._examples = None

    def get_memory_data_size(self, fleet: object = None) -> int:
        """Return the number of examples here or, with `fleet`, on all ranks, which must all ask."""
        count = count_of(self._examples) if self._examples else 0
        return count if fleet is None else sum(shuffling.from_every_rank(count))

    get_shuffle_data_size = get_memory_data_size

    def local_shuffle(self) -> None:
        """Shuffle this rank's examples, in an order that follows from PyTorch's seed."""
        with self._rearranging() as examples:
            self._shuffle(examples)

    def global_shuffle(self, fleet: object = None, thread_num: int = 12) -> None:
        """Shuffle the examples, after merging lines if that is set.

        With `fleet`, all ranks must call this, and they exchange examples first.
        """
        with self._rearranging() as examples:
            self._exchange_and_merge(examples, is_alone=fleet is None or get_world_size() == 1)
            self._shuffle(examples)

    def slots_shuffle(self, slots: Iterable[str]) -> None:
        """Give each example another's values in these slots, to measure how much the slots matter.

        The slots of the call before are put back first.
        """
        if not self._settings.fea_eval:
            raise UsageError("slots_shuffle needs update_settings(fea_eval=True).")
        names, known = dict.fromkeys(as_list(slots)), [slot.name for slot in self.slots]
        if unknown := names.keys() - known:
            raise unknown_name("slot", str(unknown.pop()), known)
        with self._rearranging() as examples:
            _unscramble(examples)
            order = random_generator().permutation(count_of(examples))
            for name in names:
                examples[_UNSCRAMBLED + name] = examples[name]
                examples[name] = examples[name].take(order)

    def _change(self, **changes: Any) -> None:
        before, layout = self._settings, self._layout()
        super()._change(**changes)
        if (self._examples or self._preloading) and self._layout() != layout:
            self._settings = before
            raise UsageError(
                "What a line holds cannot change while examples are loaded. Call release_memory "
                "first, or set this before load_into_memory."
            )

    def _layout(self) -> LineFormat:
        return LineFormat(self.slots, self._leading_words(), drops_zeros=True)

    def _leading_words(self) -> tuple[str, ...]:
        has_id = self._settings.parse_ins_id or self._settings.merge_size > 0
        return (INS_ID,) * has_id + (CONTENT,) * self._settings.parse_content

    def _add(self, examples: Examples) -> None:
        if self._examples is None:
            self._examples = examples
            return
        if examples.keys() - self._examples.keys():
            raise UsageError("Lines cannot be added to merged ones. Call release_memory first.")
        with self._rearranging() as held:
            _unscramble(held)
            for name in held:
                held |= joined([{name: held[name]}, {name: examples.pop(name)}])

    def _loaded(self) -> Examples:
        if self._examples is None:
            step = "wait_preload_done" if self._preloading else "load_into_memory"
            raise UsageError(f"The dataset holds no examples. Call {step} first.")
        return self._examples

    def _refuse_while_preloading(self) -> None:
        if self._preloading is not None:
            raise UsageError("The dataset is being preloaded. Call wait_preload_done first.")

    @contextlib.contextmanager
    def _rearranging(self) -> Iterator[Examples]:
        """Yield the columns, to be changed in place.

        An interruption would leave them inconsistent, so it releases them.
        """
        examples, self._examples = self._loaded(), None
        yield examples
        self._examples = examples

    def _shuffle(self, examples: Examples) -> None:
        rearrange(examples, random_generator().permutation(count_of(examples)))

    def _exchange_and_merge(self, examples: Examples, is_alone: bool) -> None:
        merges = self._settings.merge_size > 0 and INS_ID in examples
        if merges:
            if not is_alone:
                shuffling.exchange(examples, shuffling.by_key(merging.id_hashes(examples)))
            merging.merge(examples, self.slots, self._settings.merge_size)
        if not is_alone:
            shuffling.exchange(examples, self._destinations(examples))

    def _destinations(self, examples: Examples) -> np.ndarray:
        return shuffling.balanced(count_of(examples), random_generator())


def _unscramble(examples: Examples) -> None:
    for name in [each for each in examples if each.startswith(_UNSCRAMBLED)]:
        examples[name.removeprefix(_UNSCRAMBLED)] = examples.pop(name)
