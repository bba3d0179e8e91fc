"""A lookup and an update among 10 million rows are timed against `nn.Embedding(sparse=True)`."""

import sys
import warnings
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import torch
from torch import nn, optim

import oarlock.distributed as dist
from benchmarks.harness.jobs import HUGE_PAGES, Job
from benchmarks.harness.rotation import compare, take_turns
from benchmarks.harness.worker import serve

ROWS, WIDTH, BATCH = 10_000_000, 10, (512, 26)
#: It scatters the rows' numbers over all 64 bits.
ODD = 0x9E3779B97F4A7C15 - 2**64
OPTIMIZERS = {
    "SGD": (optim.SGD, optim.SGD),
    "Adagrad": (optim.Adagrad, optim.Adagrad),
    "Adam": (optim.Adam, optim.SparseAdam),
}
DRAWS = {
    "uniform": lambda random: random.integers(ROWS, size=BATCH),
    "Zipf": lambda random: random.zipf(1.1, BATCH) * 2654435761 % ROWS,
}


def step(table, optimizer, ids):
    table(ids).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def filled(kind, rows=ROWS):
    table = dist.SparseEmbedding(WIDTH)
    optimizer = kind(table.parameters(), 0.01)
    for start in range(0, rows, 20_000):
        step(table, optimizer, torch.arange(start, start + 20_000) * ODD)
    return table, optimizer


@cache
def built(is_ours, name):
    ours, theirs = OPTIMIZERS[name]
    if is_ours:
        return filled(ours)
    return (fixed := nn.Embedding(ROWS, WIDTH, sparse=True)), theirs(fixed.parameters(), 0.01)


def make_step(is_ours, name, law):
    table, optimizer = built(is_ours, name)
    random, ids = np.random.default_rng(0), torch.empty(BATCH, dtype=torch.int64)

    def draw():
        ids.copy_(torch.from_numpy(DRAWS[law](random) * (ODD if is_ours else 1)))

    (call := partial(step, table, optimizer, ids)).tidy = draw
    draw()
    return call


def results():
    for name in OPTIMIZERS:
        with ExitStack() as jobs:
            ours, *theirs = (
                jobs.enter_context(Job([[sys.executable, "-m", __name__, threads]], 1, HUGE_PAGES))
                for threads in (2, 1, 2)
            )
            for law in DRAWS:
                turns = {x: partial(x.time, 30, x is ours, name, law) for x in (ours, *theirs)}
                times, work = take_turns(turns, 21), f"{name}, {law} ids"
                yield compare(work, times.pop(ours), "nn.Embedding", times.values(), 1 / 1.5)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse invariant")
    torch.set_num_threads(int(sys.argv[1]))
    serve(make_step, lambda: None)
