"""Criteo-shaped lines are read on 2 threads, to measure how far peak resident memory rises."""

import collections
import subprocess
import sys
import tempfile

from rich import box
from rich.table import Table

import oarlock
import oarlock.distributed as dist
from benchmarks.harness.memory import MIB, rise_during
from benchmarks.workloads import click_logs

LINES = 400_000
MOST_OF_VALUES = 1.3
#: A streaming pass's memory counts as constant if ten times the lines add no more than this.
MOST_GROWTH = 8 * MIB


def measure(kind, *files):
    oarlock.enable_static()
    dataset = getattr(dist, kind)()
    dataset.init(batch_size=512, thread_num=2, use_var=click_logs.variables(oarlock.static.data))
    dataset.set_filelist(files)
    if kind == "InMemoryDataset":
        return rise_during(dataset.load_into_memory)
    return rise_during(collections.deque, dataset, 0)


def in_a_new_process(kind, files):
    return int(subprocess.check_output([sys.executable, "-m", __name__, kind, *files]))


def table():
    result = Table("Work", "Lines", "Values", "Rise", "Target", box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as folder:
        files = click_logs.write(folder, LINES)
        rises = {
            (kind, copies): in_a_new_process(kind, files * copies)
            for kind in ("InMemoryDataset", "QueueDataset")
            for copies in (1, 10)
        }
    for (kind, copies), rise in rises.items():
        values = LINES * copies * click_logs.VALUE_BYTES
        if kind == "InMemoryDataset":
            work, most = "load_into_memory", MOST_OF_VALUES * values
        else:
            work, most = "a streaming pass", rises[kind, 1] + MOST_GROWTH
        verdict = f"{most / MIB:.0f} MiB: {'met' if rise <= most else 'MISSED'}"
        sizes = (f"{each / MIB:.0f} MiB" for each in (values, rise))
        result.add_row(work, f"{LINES * copies:,}", *sizes, verdict)
    return result


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
