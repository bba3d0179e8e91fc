"""A worker times cases for a `Job`. It needs no torch, so that Open MPI's ranks can be workers."""

import contextlib
import gc
import statistics
import sys
import time
from multiprocessing.connection import Client

MOST_KEPT = 8


def serve(make_call, barrier):
    """Answer `(repeats, *case)` with the median seconds of back-to-back `make_call(*case)()`.

    If the call has a `tidy`, that runs after it, off the clock. It may set its `warm_ups`.
    With no repeats, the case's call is dropped.
    """
    calls = {}
    with Client(sys.argv[-1]) as harness, contextlib.suppress(EOFError):
        while True:
            repeats, *case = harness.recv()
            call, tidy, times = calls.pop(case := tuple(case), None), None, []
            if not repeats:
                del call
                gc.collect()
                continue
            call = calls[case] = call or make_call(*case)
            if len(calls) > MOST_KEPT:
                del calls[next(iter(calls))]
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
