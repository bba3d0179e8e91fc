"""`load_into_memory` is timed on Criteo-shaped lines with 2 threads, against Paddle 2.6.2."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness.jobs import BENCHMARKS, HUGE_PAGES, PADDLE_2, Job
from benchmarks.harness.rotation import compare, take_turns
from benchmarks.workloads import click_logs

LINES = 400_000


def results():
    worker = BENCHMARKS / "data/workers/loading.py"
    with (
        tempfile.TemporaryDirectory() as folder,
        Job([[sys.executable, worker, "oarlock"]], 1, HUGE_PAGES) as ours,
        Job([[PADDLE_2, worker, "paddle"]], 1, HUGE_PAGES) as paddle,
    ):
        files = click_logs.write(folder, LINES)
        megabytes = sum(Path(each).stat().st_size for each in files) / 1e6
        turns = {job: partial(job.time, 1, LINES, *files) for job in (ours, paddle)}
        times = take_turns(turns, 11)
        work = f"load_into_memory, {megabytes:.0f} MB"
        yield compare(work, times[ours], "Paddle 2.6.2", [times[paddle]], 2)
