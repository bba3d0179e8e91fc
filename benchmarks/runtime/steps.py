"""A step on 2 ranks is timed against the best of PyTorch's plans on Gloo, and against its limit.

The limit is the step's matmul FLOPs at the rate of large matmuls. "MKL" leaves out oneDNN's gain.
"""

import argparse
import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, duration, geometric_mean, table_of, take_turns
from benchmarks.workloads.models import NAMES

PLANS = ("DDP", "FSDP2", "TP")
ROTATIONS = 5
#: These are our ways to run in each dtype, with the targets for their means.
TARGETS = {
    "bfloat16": {each: {"the best": 1.4, "the limit": 0.55} for each in ("default", "chosen")},
    "float32": {"default": {}} | {f"{x}, MKL": {"the best": 1.15} for x in ("default", "chosen")},
}
#: Without bfloat16 instructions a matmul is dozens of times slower, and a step is nothing else.
HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16", "bf16"]))
DTYPES = [*TARGETS] if HAS_BFLOAT16 else ["float32"]


def timed(job, name, dtype, methods, rotations=ROTATIONS):
    turns = {each: partial(job.time, 1, name, each, dtype, "gloo") for each in methods}
    return take_turns(turns, rotations)


def peers_of(name):
    plans = [each for each in PLANS if (name, each) != ("ResNet-18", "TP")]
    return [plan + way for way in ("", ", compiled") for plan in plans]


def best_peer(job, name, dtype, peers):
    """Each peer meets the best so far, as all of them would not fit in memory together."""
    best, *others = peers
    for other in others:
        times = timed(job, name, dtype, [best, other], 2)
        best, loser = sorted(times, key=lambda each: min(times[each]))
        job.drop(name, loser, dtype, "gloo")
    return best


def results(names=NAMES, dtypes=DTYPES, shortlists=None):
    for dtype in dtypes:
        ours, found = TARGETS[dtype], defaultdict(list)
        limits = {each: "limit" + "".join(each.partition(",")[1:]) for each in ours}
        for name in names:
            peers = (shortlists or {}).get(f"{name}, {dtype}") or peers_of(name)
            with torch_job("runtime/workers/steps.py", 2) as job:
                peer = best_peer(job, name, dtype, peers)
                times = timed(job, name, dtype, [*ours, peer, *dict.fromkeys(limits.values())])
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
    parser.add_argument("--dtypes", nargs="+", choices=TARGETS, default=DTYPES)
    parser.add_argument(
        "--shortlists",
        type=lambda path: json.loads(Path(path).read_text()),
        metavar="JSON",
        help='a file of the only peers to try, such as {"Llama, float32": ["DDP, compiled"]}',
    )
    options, console, found = parser.parse_args(), Console(width=140), []
    for each in results(options.models, options.dtypes, options.shortlists):
        times = " against ".join(map(duration, (each.ours_seconds, each.peer_seconds)))
        console.print(f"{each.work}: {each.speedup:.3g}x {each.peer} ({times})", highlight=False)
        found.append(each)
    console.print(table_of(found))
