"""Predicted step times are compared with measured ones, on 2 CPU ranks."""

import statistics
import time

import torch
from rich import box
from rich.table import Table

import oarlock.distributed as dist
from benchmarks.workloads import models
from oarlock.cluster import probe

STRATEGIES = {
    "chosen": {"auto_mode": "full", "use_cache": False},
    "pipeline": {"pipeline": {"enable": True, "accumulate_steps": 2}},
}
CASES = [(name, method) for method in STRATEGIES for name in models.NAMES]
JOBS, SECONDS, TOLERANCE = 3, 2, 0.2


def measure(name, method):
    probe._measured.clear()  # as in a new job
    work, times = models.build(name), []
    optimizer = torch.optim.AdamW(work.model.parameters(), lr=1e-5)
    strategy = dist.Strategy(STRATEGIES[method])
    step = dist.to_static(work.model, [work.batch], models.loss_of, optimizer, strategy)
    for _ in range(2 + max(round(SECONDS / step.plan.step_seconds), 3)):
        start = time.perf_counter()
        step(**work.batch)
        times.append(time.perf_counter() - start)
    return step.plan.step_seconds, statistics.median(times[2:])


def measure_all():
    dist.init_parallel_env()
    return [measure(*case) for case in CASES]


def table():
    shown = Table("Model", "Plan", "Predicted", "Measured", "Error", "Target", box=box.MARKDOWN)
    jobs = [dist.spawn(measure_all, (), 2).return_queues[0].get() for _ in range(JOBS)]
    for (name, method), runs in zip(CASES, zip(*jobs, strict=True), strict=True):
        error = statistics.median(predicted / measured for predicted, measured in runs) - 1
        times = (f"{statistics.median(each) * 1e3:.0f} ms" for each in zip(*runs, strict=True))
        verdict = "met" if abs(error) < TOLERANCE else "MISSED"
        shown.add_row(name, method, *times, f"{error:+.0%}", f"{TOLERANCE:.0%}: {verdict}")
    return shown
