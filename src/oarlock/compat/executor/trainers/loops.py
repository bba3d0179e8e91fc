"""These loops take a pass's batches on several threads, in a pipeline, or in step with
other ranks.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch

from oarlock.base.errors import CollectiveMismatchError
from oarlock.comm import world
from oarlock.comm.api import collectives
from oarlock.compat.executor.trainers.step import BatchStep
from oarlock.data.batches import Batch
from oarlock.data.slot import Slot
from oarlock.sparse.lod import LoDTensor


def in_threads(step: Callable[[Batch], None], batches: Iterator[Batch], threads: int) -> None:
    """Run the batches on threads, each taking the next when it is free.

    The first error stops them all.
    """
    reading, has_ended = threading.Lock(), threading.Event()

    def work() -> None:
        while not has_ended.is_set():
            with reading:
                batch = next(batches, None)
            if batch is None:
                return
            step(batch)

    if threads == 1:
        return work()
    with _sharing_cores(threads), ThreadPoolExecutor(threads, "oarlock-trainer") as pool:
        try:
            workers = [pool.submit(work) for _ in range(threads)]
            for each in wait(workers, return_when=FIRST_EXCEPTION).done:
                each.result()
        finally:
            has_ended.set()


def one_ahead(step: BatchStep, batches: Iterator[Batch]) -> None:
    """Run the batches, while a thread reads the next one and looks its ids up."""
    begun = map(step.begin, batches)
    with ThreadPoolExecutor(1, "oarlock-lookups") as pool:
        coming = pool.submit(next, begun, None)
        while inputs := coming.result():
            coming = pool.submit(next, begun, None)
            step.finish(inputs)


def in_lockstep(batches: Iterator[Batch], slots: Sequence[Slot], pads: bool) -> Iterator[Batch]:
    """Yield as many batches on every rank.

    With `pads`, a rank that has run out yields empty ones.
    """
    size = world.init_parallel_env().nranks
    while True:
        batch = next(batches, None)
        collectives.all_reduce(with_data := torch.tensor(int(batch is not None)))
        if not with_data:
            return
        if with_data < size and not pads:
            raise CollectiveMismatchError(
                f"Only {int(with_data)} of the {size} ranks have another batch. With split or "
                "stages, give every rank's dataset the same files, in the same order."
            )
        yield batch or {each.name: _empty(each) for each in slots}


def _empty(slot: Slot) -> torch.Tensor | LoDTensor:
    rows = torch.empty(0, *slot.shape[1:], dtype=slot.dtype)
    return LoDTensor(rows, [[0]]) if slot.is_sparse else rows


@contextlib.contextmanager
def _sharing_cores(threads: int) -> Iterator[None]:
    cores = torch.get_num_threads()
    torch.set_num_threads(max(cores // threads, 1))
    try:
        yield
    finally:
        torch.set_num_threads(cores)
