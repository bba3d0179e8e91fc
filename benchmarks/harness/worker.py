"""A worker times cases for a `Job`. It needs no torch, so that Open MPI's ranks can be workers."""

import contextlib
import functools
import statistics
import sys
import time
from multiprocessing.connection import Client


def serve(make_call, barrier):
    """Answer `(repeats, *case)` with the median seconds of back-to-back `make_call(*case)()`.

    If the call has a `tidy`, that runs after it, off the clock. It may set its `warm_ups`.
    """
    make_call = functools.lru_cache(maxsize=8)(make_call)
    with Client(sys.argv[-1]) as harness, contextlib.suppress(EOFError):
        while True:
            repeats, *case = harness.recv()
            call, times = make_call(*case), []
            tidy = getattr(call, "tidy", lambda: None)
            barrier()
            for _ in range(max(repeats // 4, getattr(call, "warm_ups", 1))):
                call()
                tidy()
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
                tidy()
            harness.send(statistics.median(times))
