"""`to_static` trains on 2 ranks, on batches padded to their own longest sequence, and eagerly."""

from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, take_turns

#: Each turn takes so many steps. In all, a run has fewer than there are lengths.
STEPS = {"8-layer Qwen2": 5, "SmolLM2-135M": 3}
ROTATIONS = 9
#: A target of "at most 1.25 times the time".
SLOWER = 1 / 1.25


def new_lengths(name):
    with torch_job("runtime/workers/changing_shapes.py", 2) as job:
        methods = ("ours", "DDP")
        turns = {each: partial(job.time, 1, name, each, STEPS[name]) for each in methods}
        times = take_turns(turns, ROTATIONS)
    ours, theirs = ([each / STEPS[name] for each in times[method]] for method in methods)
    return compare(f"{name}, each batch a new length", ours, "DDP on Gloo", [theirs], 1.1)


def first_step(name):
    with torch_job("runtime/workers/changing_shapes.py", 2) as job:
        pairs = [[job.time(1, name, each, 1) for each in ("new", "again")] for _ in range(25)]
    first, later = zip(*pairs, strict=True)
    return compare(f"{name}, first step at a length", first, "a later one", [later], SLOWER)


def eager(name):
    with torch_job("runtime/workers/changing_shapes.py", 2) as job:
        turns = {each: partial(job.time, 2, name, each, 1) for each in ("eager", "captured")}
        times = take_turns(turns, ROTATIONS)
    return compare(f"{name}, eagerly", times["eager"], "captured", [times["captured"]], SLOWER)


def results():
    yield from map(new_lengths, STEPS)
    yield first_step("8-layer Qwen2")
    yield eager("Llama at 1,024 tokens")
