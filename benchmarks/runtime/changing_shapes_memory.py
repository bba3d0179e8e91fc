"""A rank's resident memory is measured while the 8-layer Qwen2 trains on 500 different shapes."""

import itertools
import random

import psutil
from rich import box
from rich.table import Table

import oarlock.distributed as dist
from benchmarks.harness.memory import MIB
from benchmarks.runtime.workers.changing_shapes import build, our_step, padded

MARKS = (100, 300, 500)
#: The allocator's own drift is less than this, and one program for each shape was 22 MiB.
FLAT = 0.05 * MIB


def measure(full_graph):
    step, draws = our_step(build("8-layer Qwen2"), full_graph=full_graph), random.Random(0)
    shapes, resident = draws.sample([*itertools.product(range(2, 8), range(8, 92))], MARKS[-1]), []
    shapes.insert(0, shapes.pop(shapes.index(max(shapes))))  # or a larger one would raise the peak
    for shape in shapes:
        step(**padded(6000, *shape, draws))
        resident.append(psutil.Process().memory_info().rss)
    return [max(resident[mark - 50 : mark]) for mark in MARKS]


def table():
    columns = (f"After {each}" for each in MARKS)
    result = Table("Way", *columns, "Growth a shape", "Target", box=box.MARKDOWN)
    for way, full_graph in (("by default", None), ("eagerly", False)):
        sizes = max(each.get() for each in dist.spawn(measure, (full_graph,), 2).return_queues)
        growth = (sizes[-1] - sizes[0]) / (MARKS[-1] - MARKS[0])
        figures = (*(f"{each / MIB:.0f} MiB" for each in sizes), f"{growth / MIB:.3f} MiB")
        result.add_row(way, *figures, "flat: met" if growth <= FLAT else "flat: MISSED")
    return result
