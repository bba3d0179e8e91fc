"""Each process of a `Ranks` pool runs the loop in this module."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from oarlock.base import environment
from oarlock.base.jobdir import JobDir

DUMP_STACKS = signal.SIGUSR2


def stacks_path(job: JobDir, rank: int) -> Path:
    return job.path / f"stacks.{rank}"


def serve(pipe: Connection) -> None:
    """Answer each request with `(True, result)` or `(False, traceback)`."""
    import oarlock.distributed as dist  # pytest loads this module for every project

    job = JobDir.current()
    assert job is not None
    faulthandler.register(DUMP_STACKS, stacks_path(job, environment.rank()).open("w"))
    multiprocessing.set_start_method(None, force=True)  # a loader's workers start as in a script
    pipe.send((True, None))
    with contextlib.suppress(EOFError):
        while True:
            sys.path[:], folder, call = pickle.loads(pipe.recv_bytes())
            try:
                os.chdir(folder)
                function, args, kwargs = pickle.loads(call)
                dist.init_parallel_env()
                reply = cloudpickle.dumps((True, function(*args, **kwargs)))
                # Peers that still expect a call from this rank now fail instead of hanging.
                dist.destroy_process_group()
            except BaseException:  # pytest's failures are not Exceptions
                reply = pickle.dumps((False, traceback.format_exc()))
            sys.stdout.flush()
            pipe.send_bytes(reply)
