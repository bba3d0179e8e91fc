"""A step of Lightning's Trainer on 2 ranks is timed under our strategy, DDP and `to_static`."""

from functools import partial

from benchmarks.harness.jobs import torch_job
from benchmarks.harness.rotation import compare, geometric_mean, take_turns

NAMES = ("wide MLP", "tiny GPT-2", "Llama")
TARGETS = {"Lightning's DDP": 1.1, "to_static": 0.9}
ROTATIONS = 5


def results(names=NAMES):
    found = {peer: [] for peer in TARGETS}
    for name in names:
        with torch_job("integrations/workers/lightning_steps.py", 2) as job:
            turns = {each: partial(job.time, 3, name, each) for each in ("ours", *TARGETS)}
            times = take_turns(turns, ROTATIONS)
        for peer, compared in found.items():
            compared.append(compare(f"Lightning, {name}", times["ours"], peer, [times[peer]]))
            yield compared[-1]
    for peer, compared in found.items():
        yield geometric_mean("Lightning, geometric mean", peer, compared, TARGETS[peer])
