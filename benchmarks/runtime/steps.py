"""A step of the chosen plan is timed on 2 ranks, against PyTorch's plans and our forced ones."""

import statistics
from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import Result, compare, take_turns
from benchmarks.workloads.models import NAMES

PEERS = ("DDP", "FSDP2", "TP")
FORCED = ("data parallel", "ZeRO 2", "ZeRO 3", "tensor parallel")
#: Each rank trains the whole model on its own rows, eagerly.
LIMIT = "no communication"
REPEATS = {"tiny GPT-2": 8}
ROTATIONS = 5
# "Never slower beyond the noise".
NOISE = 0.95


def against(name, methods, backend):
    """Each comparison has its own job, or GPT-2's contestants would not fit in memory together."""
    methods = [each for each in methods if name != "ResNet-18" or each not in ("TP", FORCED[-1])]
    with torch_job("runtime/workers/steps.py", 2) as job:
        turn = partial(job.time, REPEATS.get(name, 1), name)
        turns = {each: partial(turn, each, backend) for each in methods}
        times = take_turns({"chosen": partial(turn, "chosen", None), **turns}, ROTATIONS)
    ours = times.pop("chosen")
    rivals = times.keys() - {LIMIT}
    return ours, times, min(rivals, key=lambda each: statistics.median(times[each]))


def results():
    on_gloo = []
    for name in NAMES:
        ours, times, best = against(name, PEERS, "gloo")
        on_gloo.append(compare(name, ours, f"{best} on Gloo", [times[best]], NOISE))
        yield on_gloo[-1]
        if name == "wide MLP":
            yield compare(name, ours, "DDP on Gloo", [times["DDP"]], 2)
        ours, times, best = against(name, (*PEERS, LIMIT), "shm")
        yield compare(name, ours, f"{best} on shm", [times[best]])
        yield compare(name, ours, LIMIT, [times[LIMIT]])
        ours, times, best = against(name, FORCED, None)
        yield compare(name, ours, f"our {best}", [times[best]], 1 / 1.1)
    columns = zip(
        *((x.ours_seconds, x.peer_seconds, x.speedup, *x.quartiles) for x in on_gloo), strict=True
    )
    ours, theirs, speedup, *quartiles = map(statistics.geometric_mean, columns)
    yield Result("geometric mean", "the best on Gloo", ours, theirs, speedup, tuple(quartiles), 1.3)
