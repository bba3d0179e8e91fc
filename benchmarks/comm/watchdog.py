"""The watchdog's cost is measured as a fraction of a step of the demo's GPT, on 2 ranks.

It is below what timing with and without could show, so it is added up: the CPU time of its threads,
and that of writing each of the step's calls into the flight recorder.
"""

import os
import threading
import time
import timeit

import torch
from rich import box
from rich.table import Table

import oarlock.distributed as dist
from examples.gpt import GPT
from oarlock.base.sites import call_site
from oarlock.comm import calls
from oarlock.comm.watch.flight_recorder import RECORDER, GroupLog

STEPS, TARGET = 150, 0.01


def counters():
    own = ("oarlock watchdog", "oarlock heartbeat store")
    clocks = [time.pthread_getcpuclockid(x.ident) for x in threading.enumerate() if x.name in own]
    made = sum(each.calls for each in RECORDER.logs())
    return torch.tensor(
        [time.perf_counter(), sum(map(time.clock_gettime, clocks)), made], dtype=torch.float64
    )


def seconds_to_note_a_call():
    log, tensor = GroupLog([0, 1], fail=print, is_listed=False).collectives, torch.ones(8)

    def note():
        call = calls.uniform("all_reduce", tensor.dtype, (tensor.shape,), dist.ReduceOp.SUM)
        log.begin(call, call_site()).finish()

    return timeit.timeit(note, number=10_000) / 10_000


def measure(backend):
    os.environ["PADDLE_DISTRI_BACKEND"] = backend
    dist.init_parallel_env()
    model, tokens = dist.DataParallel(GPT(vocabulary=128)), torch.randint(128, (8, 64))
    optimizer, before = torch.optim.AdamW(model.parameters(), fused=True), counters()
    for _ in range(STEPS):
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    step, threads, made = ((counters() - before) / STEPS).tolist()
    return step, threads, made * seconds_to_note_a_call()


def table():
    shown = Table("Transport", "Step", "Threads", "Recorder", "Share", "Target", box=box.MARKDOWN)
    for backend in ("shm", "gloo"):
        step, *costs = dist.spawn(measure, (backend,), 2).return_queues[0].get()
        share, times = sum(costs) / step, (f"{each * 1e6:.0f} µs" for each in costs)
        verdict = f"{TARGET:.0%}: {'met' if share < TARGET else 'MISSED'}"
        shown.add_row(backend, f"{step * 1e3:.0f} ms", *times, f"{share:.2%}", verdict)
    return shown
