"""A job of 2 ranks is timed from the launcher's start to the first finished collective."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness.rotation import compare, take_turns

SCRIPT = """
import time
import torch
import {module} as dist

dist.{init}
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 0:
    print(time.time())
dist.destroy_process_group()
"""
CONTESTANTS = {
    "oarlock": (["oarlock", "run"], "oarlock.distributed", "init_parallel_env()"),
    "torchrun": (
        ["torchrun", "--master-addr=127.0.0.1"],
        "torch.distributed",
        "init_process_group('gloo')",
    ),
}


def seconds_to_first_collective(name):
    (program, *flags), module, init = CONTESTANTS[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "first.py").write_text(SCRIPT.format(module=module, init=init))
        command = [
            Path(sys.executable).with_name(program),
            *flags,
            "--nproc_per_node=2",
            "first.py",
        ]
        start = time.time()
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            check=True,
            timeout=120,
        )
    return float(done.stdout) - start


def results():
    times = take_turns(
        {name: partial(seconds_to_first_collective, name) for name in CONTESTANTS}, 11
    )
    work = "launch to first collective"
    yield compare(work, times["oarlock"], "torchrun", [times["torchrun"]], 1 / 0.65)
