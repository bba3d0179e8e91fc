"""A step on one GPU, with fused AdamW, is timed against PyTorch's and against its prediction."""

import argparse
import statistics
import time
from functools import partial

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import oarlock.distributed as dist
from benchmarks.harness.rotation import compare, take_turns
from benchmarks.workloads import models

ADAMW = {"lr": 1e-5, "fused": True}
WARM_UPS, STEPS, ROTATIONS = 3, 10, 5


def on_device(name, device):
    work = models.build(name)
    model, batch = work.model.to(device), {key: x.to(device) for key, x in work.batch.items()}
    return model, batch, torch.optim.AdamW(model.parameters(), **ADAMW)


def peer_step(name, device, wrap):
    model, batch, optimizer = on_device(name, device)
    model = wrap(model)

    def step():
        models.loss_of(model(**batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds_of(step, device, count):
    """The host runs ahead of a GPU, so only the ends of a run of steps can be timed."""
    finish = torch.get_device_module(device).synchronize
    finish()
    start = time.perf_counter()
    for _ in range(count):
        step()
    finish()
    return (time.perf_counter() - start) / count


def measure(name, device):
    """Return each contestant's seconds in each rotation, and those that our plan predicts."""
    torch.compiler.reset()  # or the later models would meet its limit on recompiling
    model, batch, optimizer = on_device(name, device)
    strategy = dist.Strategy({"auto_mode": "full", "use_cache": False})
    ours = dist.to_static(model, [batch], models.loss_of, optimizer, strategy)
    steps = {
        "oarlock": partial(ours, **batch),
        "eager": peer_step(name, device, lambda model: model),
        "torch.compile": peer_step(name, device, torch.compile),
    }
    for step in steps.values():
        seconds_of(step, device, WARM_UPS)
    turns = {key: partial(seconds_of, step, device, STEPS) for key, step in steps.items()}
    return take_turns(turns, ROTATIONS), ours.plan.step_seconds


def table_for(names, device):
    peers = ("eager", "torch.compile")
    columns = [heading for peer in peers for heading in (peer, "Speed-up")]
    shown = Table("Model", "oarlock", *columns, "Predicted", "Error", box=box.MARKDOWN)
    for name in names:
        times, predicted = measure(name, device)
        ours = statistics.median(times["oarlock"])
        cells = [name, f"{ours * 1e3:.2f} ms"]
        for peer in peers:
            result = compare(name, times["oarlock"], peer, [times[peer]])
            cells += [f"{result.peer_seconds * 1e3:.2f} ms", f"{result.speedup:.3g}x"]
        shown.add_row(*cells, f"{predicted * 1e3:.2f} ms", f"{predicted / ours - 1:+.0%}")
    return shown


def table():
    if not torch.cuda.is_available():
        return "Skipped: there is no GPU."
    return table_for(models.NAMES, torch.device("cuda", 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    options = parser.parse_args()
    Console(width=140).print(table_for(options.models, options.device))
