"""`train_from_dataset` is timed on Criteo-shaped lines in memory, against Paddle 2.6.2."""

import sys
import tempfile
from functools import partial

from benchmarks.harness.jobs import BENCHMARKS, HUGE_PAGES, PADDLE_2, Job
from benchmarks.harness.rotation import compare, take_turns
from benchmarks.workloads import click_logs

LINES = 51_200
QUIET = HUGE_PAGES | {"GLOG_minloglevel": "2"}
LAYERS = {"embedding": "1,000,001 rows", "sparse_embedding": "any id"}


def results():
    worker = BENCHMARKS / "compat/workers/click_training.py"
    with (
        tempfile.TemporaryDirectory() as folder,
        Job([[sys.executable, worker, "oarlock"]], 1, HUGE_PAGES) as ours,
        # Paddle aborts if a process changes its number of threads.
        Job([[PADDLE_2, worker, "paddle"]], 1, QUIET) as on_one,
        Job([[PADDLE_2, worker, "paddle"]], 1, QUIET) as on_two,
    ):
        files = click_logs.write(folder, LINES)
        turns = {each: partial(ours.time, 1, each, 2, *files) for each in LAYERS}
        turns |= {
            threads: partial(job.time, 1, "embedding", threads, *files)
            for threads, job in ((1, on_one), (2, on_two))
        }
        times = take_turns(turns, 11)
        for layer, rows in LAYERS.items():
            work = f"{LINES:,} examples, {rows}"
            yield compare(work, times[layer], "Paddle 2.6.2", [times[1], times[2]], 1.5)
