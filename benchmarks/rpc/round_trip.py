"""A round trip between 2 workers is timed against `torch.distributed.rpc`.

The tensor goes both ways. TensorPipe polls while it is idle, so each library is started for its
turn and shut down after it.
"""

import itertools
import os
import statistics
import tempfile
import timeit
from functools import partial

import torch
import torch.distributed.rpc as torch_rpc

import oarlock.distributed as dist
from benchmarks.harness.rotation import compare, take_turns

#: What is sent, and how often in a turn.
WORKS = {"empty": (None, 300), "4 MiB tensor": (torch.ones(2**20), 40)}
#: TensorPipe chooses shared memory within a host. Between hosts it would be left with TCP.
TENSORPIPE = {"default": {}, "TCP": {"_transports": ["uv"], "_channels": ["basic"]}}
turns = itertools.count()


def echo(value):
    return value


def turn(setting, folder):
    rank, rpc = dist.get_rank(), dist.rpc if setting == "oarlock" else torch_rpc
    if setting == "oarlock":
        rpc.init_rpc(str(rank))
    else:
        meeting = f"file://{folder}/{next(turns)}"
        options = rpc.TensorPipeRpcBackendOptions(init_method=meeting, **TENSORPIPE[setting])
        rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    medians = {}
    for work, (value, repeats) in WORKS.items() if rank == 0 else ():
        times = timeit.repeat(partial(rpc.rpc_sync, "1", echo, (value,)), number=1, repeat=repeats)
        medians[work] = statistics.median(times[repeats // 4 :])
    rpc.shutdown()
    return medians


def measure(folder):
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    return take_turns({x: partial(turn, x, folder) for x in ("oarlock", *TENSORPIPE)}, 11)


def results():
    with tempfile.TemporaryDirectory() as folder:
        medians = dist.spawn(measure, (folder,), 2).return_queues[0].get()
    for work in WORKS:
        ours, *theirs = ([each[work] for each in turns] for turns in medians.values())
        yield compare(f"RPC round trip, {work}", ours, "torch.distributed.rpc", theirs, 1)
        yield compare(f"RPC round trip, {work}", ours, "the same over TCP", theirs[-1:])
