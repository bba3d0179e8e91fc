"""A lookup and an update among 10 million rows, against `torch.nn.Embedding(sparse=True)`."""

import time
import warnings
from functools import partial

import numpy as np
import torch
from harness import compare, take_turns
from torch import nn, optim

import oarlock.distributed as dist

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


def seconds(table, optimizer, draw, random, factor):
    batches = [torch.from_numpy(draw(random)) * factor for _ in range(30)]
    start = time.perf_counter()
    for ids in batches:
        step(table, optimizer, ids)
    return (time.perf_counter() - start) / len(batches)


def results():
    warnings.filterwarnings("ignore", "Sparse invariant")
    random, cores = np.random.default_rng(0), torch.get_num_threads()

    def on_threads(threads, *arguments):
        torch.set_num_threads(threads)
        return seconds(*arguments)

    for name, (our_kind, their_kind) in OPTIMIZERS.items():
        ours, fixed = filled(our_kind), nn.Embedding(ROWS, WIDTH, sparse=True)
        theirs = fixed, their_kind(fixed.parameters(), 0.01)
        for law, draw in DRAWS.items():
            turns = {x: partial(on_threads, x, *theirs, draw, random, 1) for x in (1, cores)}
            times = take_turns(
                turns | {0: partial(on_threads, cores, *ours, draw, random, ODD)}, 15
            )
            work = f"{name}, {law} ids"
            yield compare(work, times.pop(0), "nn.Embedding", list(times.values()), 1 / 1.5)
