"""A step of a 1024-4096-4096-1024 MLP is timed on 2 ranks, at batch 32 each, with fused AdamW."""

from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, take_turns

WRAPPERS = ("ddp", "ddp with views", "oarlock", "alone", "ddp on shm")
# Both sides run in the same processes, and so with the same allocator.
ALLOCATORS = {"": {}, ", 4 KiB pages": {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}}


def results():
    for label, variables in ALLOCATORS.items():
        with torch_job("parallel/workers/steps.py", 2, **variables) as job:
            times = take_turns({name: partial(job.time, 3, name) for name in WRAPPERS}, 15)
        ddp, work = [times["ddp"], times["ddp with views"]], f"DataParallel step{label}"
        yield compare(work, times["oarlock"], "torch DDP on Gloo", ddp, 1.4)
        yield compare(work, times["oarlock"], "no communication", [times["alone"]])
        yield compare(
            f"torch DDP step on shm{label}", times["ddp on shm"], "torch DDP on Gloo", ddp
        )
