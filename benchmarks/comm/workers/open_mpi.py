"""This worker calls Open MPI's collectives through mpi4py."""

from functools import partial

import numpy as np
from mpi4py import MPI

from benchmarks.harness.worker import serve


def make_call(in_place, nbytes):
    sent, received = (np.full(nbytes // 4, 0, np.float32) for _ in range(2))
    source = MPI.IN_PLACE if in_place else [sent, MPI.FLOAT]
    return partial(MPI.COMM_WORLD.Allreduce, source, [received, MPI.FLOAT], MPI.SUM)


serve(make_call, MPI.COMM_WORLD.Barrier)
