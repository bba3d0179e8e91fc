"""A script's own loop under `prepare` is timed against `to_static`, and against stock DDP."""

from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, take_turns

ROTATIONS = 7
#: Our step is to be at least so many times as fast as each of these.
TARGETS = {"to_static": 0.9, "DDP": 1.1}
LOSSES = ("its own loss", "its own loss, outputs kept", "a loss outside")


def results(names=("Llama",)):
    for name in names:
        for loss in LOSSES:
            with torch_job("runtime/workers/own_loop.py", 2) as job:
                turns = {x: partial(job.time, 1, name, loss, x) for x in ("prepare", *TARGETS)}
                times = take_turns(turns, ROTATIONS)
            for peer, target in TARGETS.items():
                yield compare(f"{name}, {loss}", times["prepare"], peer, [times[peer]], target)
