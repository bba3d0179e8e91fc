"""A rank's peak of tensors is measured on 2 ranks, with no limit and with the smallest possible."""

import itertools
import re

import torch
from rich import box
from rich.table import Table

import oarlock.distributed as dist
from benchmarks.harness.memory import MIB, allocated_during, bytes_alive
from benchmarks.workloads import models


def measure(name, is_tight):
    work = models.build(name)
    optimizer = torch.optim.AdamW(work.model.parameters())

    def planned(limit):
        strategy = dist.Strategy({"auto_mode": "full", "memory_limit": limit, "use_cache": False})
        return dist.to_static(work.model, [work.batch], models.loss_of, optimizer, strategy)

    try:
        step, limit = planned(1 if is_tight else None), None
    except ValueError as error:
        limit = int(re.search(r"would do is (\d+)", str(error))[1])
    step = planned(limit) if limit else step
    step(**work.batch)
    return step.plan.peak_bytes, bytes_alive() + allocated_during(lambda: step(**work.batch)), limit


def table():
    result = Table("Model", "Limit", "Predicted", "Measured", "Ratio", "Target", box=box.MARKDOWN)
    for name, is_tight in itertools.product(models.NAMES, (False, True)):
        ranks = [each.get() for each in dist.spawn(measure, (name, is_tight), 2).return_queues]
        predicted, measured, limit = max(ranks)
        is_met = abs(predicted / measured - 1) <= 0.15 and measured <= (limit or measured)
        sizes = (f"{each / MIB:.1f} MiB" if each else "" for each in (limit, predicted, measured))
        result.add_row(name, *sizes, f"{predicted / measured:.3f}", "met" if is_met else "MISSED")
    return result
