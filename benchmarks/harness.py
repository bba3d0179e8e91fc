"""Runs contestants in turns, and compares them turn by turn.

A shared machine has fast and slow phases that last seconds. So every job stays up, asleep, and each
is given a short turn in rotation; a ratio is the median of the ratios within each rotation.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import Listener
from pathlib import Path

HERE = Path(__file__).parent
PEERS = HERE.parent / ".venv-peers" / "bin"
RUN = sys.executable, "-m", "oarlock", "run"
# `oarlock run` gives this to its ranks, so the peer gets it too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Job:
    """Ranks that run `worker.serve`, and wait for cases to time."""

    def __init__(self, commands, size, variables):
        self._resources = contextlib.ExitStack()
        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        listener = self._resources.enter_context(Listener(f"{folder}/socket"))
        variables = variables | {
            "PADDLE_LOG_DIR": folder,
            "PADDLE_LOG_LEVEL": "WARNING",
            "OMP_NUM_THREADS": "1",
        }
        for command in commands:
            words = [*map(str, command), listener.address]
            self._resources.callback(subprocess.Popen(words, env=os.environ | variables).wait)
        self._ranks = [self._resources.enter_context(listener.accept()) for _ in range(size)]

    def time(self, *case):
        """The median seconds of one call, on the slowest rank."""
        for rank in self._ranks:
            rank.send(case)
        return max(rank.recv() for rank in self._ranks)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._resources.close()


def torch_job(script, size, **variables):
    return Job([[*RUN, "--nproc_per_node", size, HERE / script]], size, variables)


def mpi_job(script, size):
    root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    placement = (
        ["--bind-to", "core"] if size <= len(os.sched_getaffinity(0)) else ["--oversubscribe"]
    )
    shared_memory_only = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    command = [PEERS / "mpirun", *root, *placement, *shared_memory_only, "-n", size]
    return Job([[*command, PEERS / "python", HERE / script]], size, HUGE_PAGES)


@dataclass
class Result:
    work: str
    peer: str
    ours_seconds: float
    peer_seconds: float
    #: The peer's time over ours, with the quartiles of the same.
    speedup: float
    quartiles: tuple[float, float]
    target: float | None


def take_turns(contestants, rotations):
    """Each contestant's seconds in each rotation. Who goes first alternates."""
    times = {name: [] for name in contestants}
    for rotation in range(rotations):
        for name in list(contestants)[:: -1 if rotation % 2 else 1]:
            times[name].append(contestants[name]())
    return times


def compare(work, ours, peer, variants, target=None):
    """`variants` are the peer's times under each of its settings. The best one counts."""
    theirs = min(variants, key=statistics.median)
    low, median, high = statistics.quantiles(
        [t / o for t, o in zip(theirs, ours, strict=True)], n=4
    )
    medians = statistics.median(ours), statistics.median(theirs)
    return Result(work, peer, *medians, median, (low, high), target)
