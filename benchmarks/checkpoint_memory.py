"""How far a save or a load raises a rank's peak resident memory. The state is cut over 2 ranks."""

import re
import tempfile
from pathlib import Path

import torch
from rich import box
from rich.table import Table
from torch.distributed.tensor import DTensor

import oarlock.distributed as dist

MIB = 2**20


def peak():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def rise_during(function, *arguments):
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = peak()
    function(*arguments)
    return peak() - before


def measure(mebibytes, tensors, folder):
    dist.init_parallel_env()
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    shape = (mebibytes * MIB // 2 // tensors // 8192, 2048)
    state = {
        str(index): DTensor.from_local(torch.ones(shape), mesh, [dist.Shard(0)])
        for index in range(tensors)
    }
    return [
        rise_during(each, state, folder) for each in (dist.save_state_dict, dist.load_state_dict)
    ]


def table():
    result = Table("State", "Tensors", "Save", "Load", "Target", box=box.MARKDOWN)
    for mebibytes, tensors in ((512, 32), (512, 1), (5120, 320), (5120, 1)):
        with tempfile.TemporaryDirectory() as folder:
            job = dist.spawn(measure, (mebibytes, tensors, folder), 2)
            rises = [*map(max, zip(*(each.get() for each in job.return_queues), strict=True))]
        most = mebibytes // 2 // 4
        verdict = f"{most} MiB: {'met' if max(rises) < most * MIB else 'MISSED'}"
        cells = (f"{each / MIB:.1f} MiB" for each in rises)
        result.add_row(f"{mebibytes} MiB", str(tensors), *cells, verdict)
    return result
