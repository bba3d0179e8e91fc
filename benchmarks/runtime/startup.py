"""`to_static` is timed as it starts GPT-2 small on 2 ranks, each time in new processes."""

import os
import statistics
import tempfile
import time

import torch
from rich import box
from rich.table import Table

import oarlock.distributed as dist
from benchmarks.workloads import models
from oarlock.framework import set_flags


def measure(cache):
    os.environ["OARLOCK_CACHE_DIR"] = cache
    dist.init_parallel_env()
    work, strategy = models.build("GPT-2 small"), dist.Strategy({"auto_mode": "full"})
    optimizer = torch.optim.AdamW(work.model.parameters())
    dist.barrier()
    start = time.perf_counter()
    dist.to_static(work.model, [work.batch], models.loss_of, optimizer, strategy)
    return time.perf_counter() - start


def first_step(fuses):
    """Time a default job in bfloat16 up to the end of its first step, with an empty cache."""
    dist.init_parallel_env()
    set_flags({"FLAGS_fuse_operators": fuses})
    work, amp = models.build("GPT-2 small"), {"enable": True, "dtype": "bfloat16"}
    optimizer = torch.optim.AdamW(work.model.parameters(), fused=True)
    with tempfile.TemporaryDirectory() as os.environ["OARLOCK_CACHE_DIR"]:
        dist.barrier()
        start = time.perf_counter()
        strategy = dist.Strategy({"amp": amp})
        dist.to_static(work.model, None, models.loss_of, optimizer, strategy)(**work.batch)
        return time.perf_counter() - start


def delay_from_fusion():
    jobs = (dist.spawn(first_step, (fuses,), 2) for fuses in (True, False))
    fused, unfused = (max(each.get() for each in job.return_queues) for job in jobs)
    return fused - unfused


def table():
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            jobs = (dist.spawn(measure, (cache,), 2) for _ in range(2))
            runs.append([max(each.get() for each in job.return_queues) for job in jobs])
        runs[-1].append(delay_from_fusion())
    result = Table("Work", "Time", "Target", box=box.MARKDOWN)
    works = {
        "capture, solve and emit": 10,
        "the same with a cached plan": 3,
        "the first step's delay from fusion, with a cold cache": 10,
    }
    for (work, most), times in zip(works.items(), zip(*runs, strict=True), strict=True):
        seconds = statistics.median(times)
        result.add_row(
            work, f"{seconds:.2f} s", f"{most} s: {'met' if seconds < most else 'MISSED'}"
        )
    return result
