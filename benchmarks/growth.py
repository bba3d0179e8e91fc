"""Each work runs at its usual size and at ten times that, to see how time and memory grow."""

import collections
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch
from rich import box
from rich.table import Table
from torch.testing._internal.distributed.fake_pg import FakeStore

import oarlock
import oarlock.distributed as dist
from benchmarks.harness.memory import MIB, rise_during
from benchmarks.workloads import click_logs, models
from oarlock.comm import pickles

#: Growth of ten times counts as no faster than the work up to this much noise.
MOST = 12
#: A smaller rise is the allocator's noise.
LEAST_BYTES = 16 * MIB
RUNS = 3


def stepping(layers, ranks):
    """One rank runs on PyTorch's fake group, where a collective costs only its Python."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    dist.init_parallel_env()
    mock.patch.object(pickles, "_signs", return_value=False).start()  # All answers are its own.
    models.hf.logging.set_verbosity_error()
    work = models.gpt2(2 * ranks, 32, vocab_size=512, n_embd=128, n_head=4, n_layer=layers)
    optimizer = torch.optim.AdamW(work.model.parameters(), fused=True)
    strategy = dist.Strategy({"auto_mode": "full", "use_cache": False})
    made = []
    yield (
        "to_static",
        lambda: made.append(
            dist.to_static(work.model, [work.batch], models.loss_of, optimizer, strategy)
        ),
    )
    yield "10 steps", lambda: [made[0](**work.batch) for _ in range(10)]


def checkpoint(tensors, folder):
    state = {str(index): torch.ones(4 * MIB) for index in range(tensors)}
    yield "save", functools.partial(dist.save_state_dict, state, folder)
    yield "load", functools.partial(dist.load_state_dict, state, folder)


def data_file(lines, folder):
    oarlock.enable_static()
    use_var, files = click_logs.variables(oarlock.static.data), click_logs.write(folder, lines, 1)
    streamed, held = datasets = dist.QueueDataset(), dist.InMemoryDataset()
    for each in datasets:
        each.init(batch_size=512, thread_num=2, use_var=use_var)
        each.set_filelist(files)
    yield "a streaming pass", functools.partial(collections.deque, streamed, 0)
    yield "load_into_memory", held.load_into_memory


#: From a factor and a folder to the works, each a name and a function.
SIZES = {
    "4 layers": lambda factor, _: stepping(4 * factor, 2),
    "8 ranks": lambda factor, _: stepping(4, 8 * factor),
    "a checkpoint of 256 MiB": lambda factor, folder: checkpoint(16 * factor, folder),
    "a file of 100,000 lines": lambda factor, folder: data_file(100_000 * factor, folder),
}


def measure(size, factor):
    with tempfile.TemporaryDirectory() as folder:
        for name, work in SIZES[size](int(factor), folder):
            start = time.perf_counter()
            rise = rise_during(work)
            yield name, (time.perf_counter() - start, rise)


def in_a_new_process(size, factor):
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__, size, str(factor)]))


def table():
    columns = "Usual size", "Work", "Time", "At 10x", "Memory", "At 10x", "Target"
    result = Table(*columns, box=box.MARKDOWN)
    for size in SIZES:
        runs = [[in_a_new_process(size, factor) for factor in (1, 10)] for _ in range(RUNS)]
        for name in runs[0][0]:
            (seconds, rise), (slower, higher) = (
                map(statistics.median, zip(*(each[name] for each in side), strict=True))
                for side in zip(*runs, strict=True)
            )
            is_met = slower <= MOST * seconds and higher <= MOST * max(rise, LEAST_BYTES)
            times = f"{seconds:.3g} s", f"{slower / seconds:.1f}x"
            memory = f"{rise / MIB:.0f} MiB", f"{higher / MIB:.0f} MiB"
            result.add_row(size, name, *times, *memory, "met" if is_met else "MISSED")
    return result


if __name__ == "__main__":
    print(json.dumps(dict(measure(*sys.argv[1:]))))
