"""A thread may iterate a loader while the training loop draws random numbers."""

import itertools
import queue
import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import oarlock.distributed as dist
from oarlock.base.errors import UsageError

DRAWS = {
    "torch": lambda: torch.rand(()).item() + F.dropout(torch.ones(9)).sum().item(),
    "random": lambda: random.gauss() + random.randrange(2**40) % 7 + random.getrandbits(70) % 5,
    "numpy.random": lambda: np.random.rand(),
}


class Slow:
    def __init__(self, augment):
        self.augment = augment

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.002)
        return index + self.augment()


def from_a_thread(loader):
    def read():
        try:
            for batch in loader:
                ready.put(batch)
            ready.put(None)
        except UsageError as error:
            ready.put(error)

    ready = queue.Queue()
    threading.Thread(target=read).start()
    while isinstance(item := ready.get(), torch.Tensor):
        yield item
    if item:
        raise item


def train(augment, in_the_loop, iterate=from_a_thread):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    loader = dist.shard_dataloader(DataLoader(Slow(augment), 3, shuffle=True))
    return [(x.tolist(), [DRAWS[each]() for each in in_the_loop]) for x in iterate(loader)]


@pytest.mark.parametrize(
    ("loading", "in_the_loop"),
    [("torch", [*DRAWS]), ("numpy.random", [*DRAWS]), ("random", ["torch", "numpy.random"])],
)
def test_the_thread_changes_neither_the_batches_nor_the_loops_draws(ranks, loading, in_the_loop):
    def on_each_rank():
        def augment():
            return DRAWS[loading]()

        assert train(augment, in_the_loop) == train(augment, in_the_loop, iter)

    ranks(3, "shm").run(on_each_rank)


def draw_once_while_loading(augment):
    """Return the loop's one draw, which it makes in the middle of a sample of the last batch."""
    samples, is_loading, has_drawn = itertools.count(), threading.Event(), threading.Event()

    def waiting():
        value = augment()
        if next(samples) == 22:
            is_loading.set()
            has_drawn.wait()
        return value

    random.seed(0)
    batches = from_a_thread(dist.shard_dataloader(DataLoader(Slow(waiting), 3)))
    next(batches)
    is_loading.wait()
    drawn = random.random()
    has_drawn.set()
    list(batches)
    return drawn


def test_one_draw_in_the_middle_of_a_sample_is_right_or_refused(ranks):
    def on_each_rank():
        assert draw_once_while_loading(lambda: 0) == random.Random(0).random()
        with pytest.raises(UsageError, match="loop draws from random"):
            draw_once_while_loading(lambda: random.random())

    ranks(1).run(on_each_rank)


def test_a_generator_that_both_threads_need_is_refused(ranks):
    def on_each_rank():
        with pytest.raises(UsageError, match=r"loop draws from random, and so .*num_workers"):
            train(lambda: random.random(), ["random"])

    ranks(1).run(on_each_rank)


def test_a_dataset_that_seeds_pytorch_is_refused(ranks):
    def augment():
        torch.manual_seed(1)
        return torch.rand(())

    def on_each_rank():
        with pytest.raises(UsageError, match=r"augment calls manual_seed.*num_workers"):
            train(augment, [])

    ranks(3, "shm").run(on_each_rank)
