"""A job is a set of worker processes that stay up, and time whichever case they are sent."""

import contextlib
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Listener
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1]
ROOT = BENCHMARKS.parent
PEERS = ROOT / ".venv-peers/bin"
PADDLE_2, PADDLE_3 = (ROOT / f".venv-paddle-{each}/bin/python" for each in ("2.6.2", "3.3.1"))
RUN = sys.executable, "-m", "oarlock", "run"
# `oarlock run` gives this to its ranks, so the peer gets it too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Job:
    """A job starts ranks that run `worker.serve`, and stops them when it is closed."""

    def __init__(self, commands, size, variables):
        self._resources = contextlib.ExitStack()
        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        listener = self._resources.enter_context(Listener(f"{folder}/socket"))
        variables = variables | {
            # Workers import this package too, and some run in a peer's environment.
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
            "PADDLE_LOG_DIR": folder,
            "PADDLE_LOG_LEVEL": "WARNING",
            "OMP_NUM_THREADS": "1",
        }
        for command in commands:
            words = [*map(str, command), listener.address]
            self._resources.callback(subprocess.Popen(words, env=os.environ | variables).wait)
        self._ranks = [self._resources.enter_context(listener.accept()) for _ in range(size)]

    def time(self, *case):
        """Return the median seconds of one call, on the slowest rank."""
        for rank in self._ranks:
            rank.send(case)
        return max(rank.recv() for rank in self._ranks)

    def drop(self, *case):
        """Have the ranks free what they hold for a case."""
        for rank in self._ranks:
            rank.send((0, *case))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._resources.close()


def torch_job(script, size, **variables):
    return Job([[*RUN, "--nproc_per_node", size, BENCHMARKS / script]], size, variables)


def mpi_job(script, size):
    root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    placement = (
        ["--bind-to", "core"] if size <= len(os.sched_getaffinity(0)) else ["--oversubscribe"]
    )
    shared_memory_only = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    command = [PEERS / "mpirun", *root, *placement, *shared_memory_only, "-n", size]
    return Job([[*command, PEERS / "python", BENCHMARKS / script]], size, HUGE_PAGES)
