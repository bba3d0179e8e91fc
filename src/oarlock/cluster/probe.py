"""Measures the ranks of the running job, all at once, in a fraction of a second."""

import platform
import statistics
import time
from collections.abc import Callable

import psutil
import torch

from oarlock.base import environment
from oarlock.cluster.cluster import Cluster, Device, Link
from oarlock.comm import world
from oarlock.comm.objects import everyones
from oarlock.comm.reduce_op import ReduceOp

_measured: dict[tuple[object, ...], Cluster] = {}


def memory_of(device: torch.device) -> int:
    """A rank's share of its device's bytes."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total // environment.local_size(world.get_world_size())


def name_of(device: torch.device) -> str:
    """The same on another day, and different on a machine where another plan might be better."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.node()


def measure(device: torch.device) -> Cluster:
    """Every rank calls it. It is done once in a process, and draws no random number."""
    transport = world.member_transport(None)
    key = device, transport.size, world.get_backend(), torch.get_num_threads()
    if all(everyones(transport, key in _measured)):
        return _measured[key]
    scale = 8 if device.type == "cuda" else 1

    def ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=device)

    def seconds(call: Callable[[], object], repeats: int, inner: int = 1) -> float:
        transport.barrier(sync=True)
        times = []
        for _ in range(repeats + 1):
            start = time.perf_counter()
            for _ in range(inner):
                call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append((time.perf_counter() - start) / inner)
        return statistics.median(times[1:])

    def seconds_a_flop(size: int, dtype: torch.dtype) -> float:
        matrix = ones(size, size, dtype=dtype)
        return seconds(lambda: matrix @ matrix, 3) / (2 * size**3)

    tiny, large, message = ones(1), ones(scale**2 * 2**21), ones(scale * 2**19)
    own = [
        seconds_a_flop(384 * scale, torch.float32),
        seconds_a_flop(192 * scale, torch.bfloat16),
        seconds(lambda: large + large, 3) / (2 * large.nbytes),
        seconds(lambda: torch.ops.aten.mul.Tensor(tiny, tiny), 3, inner=30),
        seconds(lambda: transport.all_reduce(tiny, ReduceOp.MAX, sync=True), 7),
        seconds(lambda: transport.all_reduce(message, ReduceOp.SUM, sync=True), 3),
    ]
    answers = everyones(transport, (own, transport.overlaps))
    flop, half_flop, byte, overhead, latency, bulk = map(
        max, zip(*(x for x, _ in answers), strict=True)
    )
    sent = 2 * message.nbytes * max(transport.size - 1, 1) / transport.size
    link = Link(
        latency, sent / max(bulk - latency, bulk / 2), all(overlaps for _, overlaps in answers)
    )
    kernels = Device(device.type, 1 / flop, 1 / half_flop, 1 / byte, overhead)
    _measured[key] = Cluster(transport.size, kernels, link)
    return _measured[key]
