"""Two ranks save and load 512 MiB in 32 tensors, which are sharded by rows or replicated."""

import tempfile
from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, take_turns

DCP = ("dcp", "dcp, 2 threads")


def results():
    with (
        tempfile.TemporaryDirectory() as folder,
        torch_job("checkpoint/workers/save_and_load.py", 2) as job,
    ):

        def timed(work, layout, *methods):
            turns = {each: partial(job.time, 1, work, each, layout, folder) for each in methods}
            return take_turns(turns, 11)

        for layout in ("sharded", "replicated"):
            times = timed("save", layout, "oarlock", *DCP, "plain")
            work, ours = f"save, {layout}", times["oarlock"]
            yield compare(work, ours, "DCP", [times[each] for each in DCP], 1)
            yield compare(work, ours, "plain write and fsync", [times["plain"]], 1 / 1.25)
            for work in ("load", "load from disk", "async save blocks"):
                times = timed(work, layout, "oarlock", "dcp")
                yield compare(f"{work}, {layout}", times["oarlock"], "DCP", [times["dcp"]], 1)
