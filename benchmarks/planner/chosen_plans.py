"""The plan that the search chooses is timed on 2 ranks, against those that a user can force."""

import statistics
from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, take_turns
from benchmarks.workloads.models import NAMES, TOY

FORCED = ("default", "ZeRO 2", "ZeRO 3", "tensor parallel")
ROTATIONS = 5


def results():
    for name in (*NAMES, TOY):
        forced = FORCED[:-1] if name == "ResNet-18" else FORCED
        with torch_job("runtime/workers/steps.py", 2) as job:
            turn = partial(job.time, 8 if name == TOY else 1, name)
            turns = {each: partial(turn, each, "bfloat16", None) for each in ("chosen", *forced)}
            times = take_turns(turns, ROTATIONS)
        best = min(forced, key=lambda each: statistics.median(times[each]))
        yield compare(name, times["chosen"], f"our {best}", [times[best]], 1 / 1.1)
