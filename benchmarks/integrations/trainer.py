"""oarlock's `Trainer` takes steps on 2 ranks, beside the stock one on DDP and `to_static`."""

from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, take_turns

NAMES = ("tiny GPT-2", "Llama", "BERT")
ROTATIONS = 9
WORKER = "integrations/workers/trainer.py"


def results(names=NAMES):
    for name in names:
        # DDP takes the default group, so it needs a job of its own to run on Gloo.
        with (
            torch_job(WORKER, 2) as ours,
            torch_job(WORKER, 2, PADDLE_DISTRI_BACKEND="gloo") as ddp,
        ):
            jobs = {"Trainer": ours, "to_static": ours, "stock": ddp}
            turns = {method: partial(job.time, 2, name, method) for method, job in jobs.items()}
            times = take_turns(turns, ROTATIONS)
        work = f"{name}, Trainer"
        yield compare(work, times["Trainer"], "the stock one on DDP", [times["stock"]], 1.1)
        yield compare(work, times["Trainer"], "to_static", [times["to_static"]], 1 / 1.1)
