"""A ZeRO step is timed on 2 ranks, for the wide MLP and for the demo's GPT at batch 8 a rank."""

from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, take_turns

FSDP = ("fsdp", "fsdp, weights kept")
REDUNDANCY = ("zero redundancy", "zero redundancy with views")


def timed(job, methods, architecture, repeats):
    return take_turns(
        {each: partial(job.time, repeats, each, architecture) for each in methods}, 15
    )


def results():
    with torch_job("parallel/workers/steps.py", 2) as job:
        times = timed(job, ("p_g_os", "p_g_os, all sharded", *FSDP), "gpt", 7)
        peer = "FSDP2 on Gloo", [times[each] for each in FSDP], 1.15
        yield compare("p_g_os step, GPT", times["p_g_os"], *peer)
        yield compare("p_g_os step, GPT, segment_size=0", times["p_g_os, all sharded"], *peer)

        times = timed(job, ("p_g_os", *FSDP, "os_g", *REDUNDANCY), "mlp", 3)
        peer = "FSDP2 on Gloo", [times[each] for each in FSDP], 1.15
        yield compare("p_g_os step, MLP", times["p_g_os"], *peer)
        peer = "DDP + ZeroRedundancyOptimizer", [times[each] for each in REDUNDANCY], 1.4
        yield compare("os_g step, MLP", times["os_g"], *peer)
