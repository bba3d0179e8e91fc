"""One of 2 ranks is killed. The job's error and the restart's first collective are timed.

Any restart that fails ends the benchmark. `torchrun` has its quickest monitor, and its script takes
fresh keys in the store, without which its restarts often fail.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness.rotation import compare, take_turns

RESTARTS, MOST_SECONDS_TO_ERROR = 20, 1
SCRIPT = """
import os, signal, time
import torch
import {module} as dist

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
{init}
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    with open("times", "a") as times:
        print(time.time(), file=times)
    if attempt == "0":
        os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
WITH_FRESH_KEYS = """
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
"""
CONTESTANTS = {
    "oarlock": ("oarlock run --max_restart", "oarlock.distributed", "dist.init_parallel_env()"),
    "torchrun": (
        "torchrun --master-addr=127.0.0.1 --monitor-interval=0.01 --max-restarts",
        "torch.distributed",
        WITH_FRESH_KEYS,
    ),
}


def seconds_after_kill(name, restarts):
    command, module, init = CONTESTANTS[name]
    program, *flags = f"{command}={restarts} --nproc_per_node=2 killed.py".split()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "killed.py").write_text(SCRIPT.format(module=module, init=init))
        done = subprocess.run(
            [Path(sys.executable).with_name(program), *flags],
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            timeout=120,
        )
        killed, then, *_ = *map(float, Path(folder, "times").read_text().split()), time.time()
    assert (done.returncode == 0) == bool(restarts), done.stderr
    return then - killed


def against_torchrun(work, restarts, rotations, target=None):
    times = take_turns(
        {x: partial(seconds_after_kill, x, restarts) for x in CONTESTANTS}, rotations
    )
    return compare(work, times["oarlock"], "torchrun", [times["torchrun"]], target)


def results():
    error = against_torchrun(f"kill to error, in {MOST_SECONDS_TO_ERROR} s", 0, 5)
    error.work += ": met" if error.ours_seconds < MOST_SECONDS_TO_ERROR else ": MISSED"
    yield error
    yield against_torchrun(f"kill to first collective, {RESTARTS} restarts", 1, RESTARTS, 1)
