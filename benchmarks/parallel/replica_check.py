"""The replica check is timed on 2 ranks, as a fraction of the steps between two checks.

It is below what timing with and without could show. So each check is timed, from a barrier, and
divided by the time of the steps that follow it.
"""

import os
import statistics
import time
from unittest import mock

import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn

import oarlock.distributed as dist
from examples.gpt import GPT
from oarlock.parallel.replica_checks.compare import ReplicaCheck

#: The early checks are closer together, and are left out.
EARLY, TIMED, TARGET = 9, 3, 0.01


def gpt():
    return GPT(vocabulary=128), torch.randint(128, (8, 64))


def wide_mlp():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))), torch.randn(16, 1024)


def tiny_mlp():
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), torch.randn(16, 16)


def loss_of(outputs):
    return F.softplus(outputs).mean()


def step_of(way, model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if way == "to_static":
        step = dist.to_static(model, None, loss_of, optimizer)
        return lambda: step(batch)
    if way == "DataParallel":
        model = dist.DataParallel(model)
    else:
        model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, way)

    def step():
        loss_of(model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(way, build, backend):
    os.environ["PADDLE_DISTRI_BACKEND"] = backend
    dist.init_parallel_env()
    torch.manual_seed(0)
    step, checks, run = step_of(way, *build()), [], ReplicaCheck.run

    def timed(check, *args):
        dist.barrier()
        started = time.perf_counter()
        run(check, *args)
        checks.append((check.steps, started, time.perf_counter() - started))

    with mock.patch.object(ReplicaCheck, "run", timed):
        while len(checks) <= EARLY + TIMED:
            step()
    counts, starts, costs = zip(*checks[EARLY:], strict=True)
    steps = counts[-1] - counts[0]
    return (starts[-1] - starts[0]) / steps, statistics.mean(costs[:-1]), steps / TIMED


def table():
    columns = ("Model", "Way", "Transport", "Step", "Check", "Interval", "Share", "Target")
    shown = Table(*columns, box=box.MARKDOWN)
    for build, way, backend in (
        (gpt, "DataParallel", "shm"),
        (gpt, "DataParallel", "gloo"),
        (gpt, "to_static", "shm"),
        (wide_mlp, "DataParallel", "shm"),
        (wide_mlp, "os_g", "shm"),
        (tiny_mlp, "DataParallel", "shm"),
        (tiny_mlp, "to_static", "shm"),
    ):
        job = dist.spawn(measure, (way, build, backend), 2)
        step, check, interval = job.return_queues[0].get()
        share, times = check / (step * interval), (f"{x * 1e3:.3g} ms" for x in (step, check))
        verdict = f"{TARGET:.0%}: {'met' if share < TARGET else 'MISSED'}"
        row = build.__name__, way, backend, *times, f"{interval:.0f}", f"{share:.2%}", verdict
        shown.add_row(*row)
    return shown


if __name__ == "__main__":
    Console(width=140).print(table())
