"""A step on 2 ranks is timed against the best of PyTorch's plans on Gloo, and against its limit.

The limit is the step's matmul FLOPs at the rate of large matmuls. "MKL" leaves out oneDNN's gain.
"""

import argparse
import statistics
from collections import defaultdict
from functools import partial

from rich.console import Console

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, geometric_mean, table_of, take_turns
from benchmarks.workloads.models import NAMES

PLANS = ("DDP", "FSDP2", "TP")
ROTATIONS = 5
#: These are our ways to run in each dtype, with the targets for their means.
TARGETS = {
    "bfloat16": {each: {"the best": 1.4, "the limit": 0.55} for each in ("default", "chosen")},
    "float32": {"default": {}, "default, MKL": {"the best": 1.15}},
}


def timed(name, dtype, methods, rotations=ROTATIONS):
    with torch_job("runtime/workers/steps.py", 2) as job:
        turns = {each: partial(job.time, 1, name, each, dtype, "gloo") for each in methods}
        return take_turns(turns, rotations)


def best_peer(name, dtype):
    """Find it in a job of its own, as all contestants would not fit in memory together."""
    plans = [each for each in PLANS if (name, each) != ("ResNet-18", "TP")]
    times = timed(name, dtype, [x + way for x in plans for way in ("", ", compiled")], 3)
    return min(times, key=lambda each: statistics.median(times[each]))


def results(names=NAMES, dtypes=TARGETS):
    for dtype in dtypes:
        ours, found = TARGETS[dtype], defaultdict(list)
        limits = {each: "limit" + "".join(each.partition(",")[1:]) for each in ours}
        for name in names:
            peer = best_peer(name, dtype)
            times = timed(name, dtype, [*ours, peer, *dict.fromkeys(limits.values())])
            for method in ours:
                work = f"{name}, {dtype}, {method}"
                yield (over_peer := compare(work, times[method], peer, [times[peer]]))
                yield (share := compare(work, times[method], "the limit", [times[limits[method]]]))
                found[method, "the best"].append(over_peer)
                found[method, "the limit"].append(share)
        for (method, peer), each in found.items():
            target = ours[method].get(peer)
            yield geometric_mean(f"geometric mean, {dtype}, {method}", peer, each, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--dtypes", nargs="+", choices=TARGETS, default=TARGETS)
    options = parser.parse_args()
    Console(width=140).print(table_of(results(options.models, options.dtypes)))
