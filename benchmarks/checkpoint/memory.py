"""Two ranks save and load a sharded state, to measure how far peak resident memory rises."""

import tempfile

import torch
from rich import box
from rich.table import Table
from torch.distributed.tensor import DTensor

import oarlock.distributed as dist
from benchmarks.harness.memory import MIB, rise_during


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
