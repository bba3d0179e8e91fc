"""The probe measures all ranks of the running job at once, in a fraction of a second."""

import contextlib
import functools
import itertools
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import torch

from oarlock.base import environment, host
from oarlock.cluster import nvml, rates
from oarlock.cluster.cluster import Cluster
from oarlock.cluster.file import connect
from oarlock.cluster.parts import Device, DeviceType, LinkType, Machine
from oarlock.cluster.presets import preset_for
from oarlock.comm import world
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.transport import Transport
from oarlock.graph.kernels import onednn

_WARM_UPS, _CALLS = 2, 100
#: Free memory varies a little between runs. A limit is rounded, so that they share a cached plan.
_LIMIT_GRAIN = 2**28


class Measurement(NamedTuple):
    #: A device's global id is its rank.
    cluster: Cluster
    #: This is true if a collective can run in the background.
    overlaps: bool


class _Hop(NamedTuple):
    """A hop has a bandwidth in GB/s, and a latency in milliseconds."""

    bandwidth: float
    latency: float


class _RankMeasurement(NamedTuple):
    hostname: str
    device: dict[str, Any]
    overlaps: bool
    #: These are measured within the host, between hosts while its other ranks are silent, and
    #: between hosts while they send too.
    inside: _Hop | None
    alone: _Hop | None
    together: _Hop | None
    gpu: nvml.Gpu | None


_measured: dict[tuple[object, ...], Measurement] = {}


def memory_of(device: torch.device) -> int:
    """Return one rank's share of its device's bytes."""
    if device.type != "cuda":
        return psutil.virtual_memory().total // environment.local_size(world.get_world_size())
    return int(torch.cuda.get_device_properties(device).total_memory) // _ranks_on_a_gpu()


def default_limit(device: torch.device) -> int:
    """Return the bytes that this rank's tensors may take. Every rank calls it."""
    if device.type != "cuda":
        return memory_of(device)
    world.member_transport(None).barrier(sync=True)  # NCCL allocates at a group's first call
    free = torch.cuda.mem_get_info(device)[0] // _ranks_on_a_gpu()
    room = rates.room_for_tensors(free + torch.cuda.memory_reserved(device))
    return room // _LIMIT_GRAIN * _LIMIT_GRAIN or room


def _ranks_on_a_gpu() -> int:
    """Under NCCL each rank has a GPU to itself, though a scheduler may hide the others from it."""
    ranks = environment.local_size(world.get_world_size())
    return 1 if world.get_backend() == "NCCL" else math.ceil(ranks / torch.cuda.device_count())


def name_of(device: torch.device) -> str:
    """Return a name that is stable over time, and differs where another plan might be better."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.node()


def hosts() -> list[list[int]]:
    """Return the ranks of each host. Every rank calls it."""
    ranks: dict[str, list[int]] = {}
    for rank, each in enumerate(
        all_gather_objects(world.member_transport(None), host.host_identity())
    ):
        ranks.setdefault(each, []).append(rank)
    return list(ranks.values())


def measure(device: torch.device, repeats: int = 9) -> Measurement:
    """Measure the job, once in a process, drawing no random numbers. Every rank calls it."""
    job = world.member_transport(None)
    key = device, job.size, world.get_backend(), torch.get_num_threads(), repeats
    if all(all_gather_objects(job, key in _measured)):
        return _measured[key]
    by_host, benchmark = hosts(), _Benchmark(device, job, repeats)
    own = next(each for each in by_host if job.rank in each)
    place = own.index(job.rank)
    rail = [each[place] for each in by_host if each[place:]]
    hops = (
        benchmark.hop(own),
        benchmark.hop(rail if place == 0 else [job.rank]),
        benchmark.hop(rail),
    )
    gpu = nvml.describe(device) if device.type == "cuda" else None
    report = _RankMeasurement(platform.node(), benchmark.device(place), job.overlaps, *hops, gpu)
    reports = all_gather_objects(job, report)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    _measured[key] = Measurement(_cluster(by_host, reports), all(x.overlaps for x in reports))
    return _measured[key]


@functools.cache
def peak_flops(device: torch.device, dtype: str) -> float:
    """Return the FLOP/s on the device's data sheet, or else time a matmul on this rank alone."""
    is_half = dtype in ("bfloat16", "float16")
    preset = device.type == "cuda" and preset_for(name_of(device), memory_of(device) / 2**30)
    if preset:
        return 1e9 * (preset.hp_gflops if is_half else preset.sp_gflops)
    multiply, flops = _matmul(device, is_half)
    with torch.autocast(device.type, enabled=False):
        return flops / min(_timed(multiply, device) for _ in range(_WARM_UPS + 3))


def _matmul(device: torch.device, is_half: bool) -> tuple[Callable[[], object], int]:
    """Return a matmul that is large enough to reach the device's rate, and its FLOPs."""
    size = 4096 if device.type == "cuda" else 192 if is_half else 512
    matrix = torch.ones(
        size, size, dtype=torch.bfloat16 if is_half else torch.float32, device=device
    )
    faster = {} if is_half else onednn.faster_on(device)
    multiply = faster.get(torch.ops.aten.mm.default, torch.mm)
    return lambda: multiply(matrix, matrix), 2 * size**3


def _timed(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


class _Benchmark:
    def __init__(self, device: torch.device, job: Transport, repeats: int) -> None:
        self._device, self._job, self._repeats = device, job, repeats
        self._scale = 8 if device.type == "cuda" else 1

    def device(self, local_rank: int) -> dict[str, Any]:
        is_gpu, tiny = self._device.type == "cuda", self._ones(1)
        # These exceed a CPU's caches, and are written in place, as fresh pages would cost more.
        large, other = self._ones(2, self._scale * 2**23)
        single, single_flops = _matmul(self._device, is_half=False)
        half, half_flops = _matmul(self._device, is_half=True)
        seconds = self._seconds(
            single,
            half,
            lambda: large.add_(other),
            lambda: [torch.ops.aten.mul.Tensor(tiny, tiny) for _ in range(_CALLS)],
        )
        return {
            "local_id": (self._device.index or 0) if is_gpu else local_rank,
            "type": DeviceType.GPU if is_gpu else DeviceType.CPU,
            "model": name_of(self._device) if is_gpu else platform.machine(),
            "memory": memory_of(self._device) / 2**30,
            "sp_gflops": single_flops / seconds[0] / 1e9,
            "hp_gflops": half_flops / seconds[1] / 1e9,
            "memory_bandwidth": 3 * large.nbytes / seconds[2] / 1e9,
            "overhead": 1e3 * seconds[3] / _CALLS,
            "measured": True,
        }

    def hop(self, ranks: Sequence[int]) -> _Hop | None:
        """Time all-reduces within the group that each rank names. Every rank calls it."""
        size = len(ranks)
        if not any(all_gather_objects(self._job, size > 1)):
            return None
        tiny, message = self._ones(1), self._ones(self._scale**2 * 2**19)
        with self._group_of(ranks) as group:
            (latency,) = self._seconds(lambda: group.all_reduce(tiny, ReduceOp.MAX, sync=True))
            (bulk,) = self._seconds(lambda: group.all_reduce(message, ReduceOp.MAX, sync=True))
        if size == 1:
            return None
        sent = 2 * message.nbytes * (size - 1) / size
        return _Hop(sent / max(bulk - latency, bulk / 2) / 1e9, 1e3 * latency / math.log2(size))

    @contextlib.contextmanager
    def _group_of(self, ranks: Sequence[int]) -> Iterator[Transport]:
        """Yield a group that is then destroyed, as each of NCCL's keeps memory on the GPU."""
        if list(ranks) == self._job.ranks:
            yield self._job
            return
        group = world.group_of(ranks, "probe")
        yield world.member_transport(group)
        self._job.barrier(sync=True)
        world.destroy_process_group(group)

    def _ones(self, *shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.float32, device=self._device)

    def _seconds(self, *calls: Callable[[], object]) -> list[float]:
        """Return each call's median time. They alternate, so a hiccup hits one sample of each."""
        self._job.barrier(sync=True)
        times: list[list[float]] = [[] for _ in calls]
        for _ in range(_WARM_UPS + self._repeats):
            for call, own in zip(calls, times, strict=True):
                own.append(_timed(call, self._device))
        return [statistics.median(each[_WARM_UPS:]) for each in times]


def _cluster(by_host: Sequence[Sequence[int]], reports: Sequence[_RankMeasurement]) -> Cluster:
    """Build a cluster whose hosts each have a switch and, if there are several, a shared NIC."""
    machines = [Machine(id, reports[each[0]].hostname) for id, each in enumerate(by_host)]
    ids = itertools.count(len(reports))

    def passive(machine: Machine, type: DeviceType, model: str) -> Device:
        machine.add_device(device := Device(next(ids), 0, machine, type, model))
        return device

    network = passive(machines[0], DeviceType.UNKNOWN, "network") if machines[1:] else None
    for machine, ranks in zip(machines, by_host, strict=True):
        own = {Device(x, machine=machine, **reports[x].device): reports[x] for x in ranks}
        for device in own:
            machine.add_device(device)
        if inside := [each.inside for each in own.values() if each.inside]:
            switch, slowest = passive(machine, DeviceType.UNKNOWN, "switch"), min(inside)
            for device, report in own.items():
                kind = LinkType.NVL if report.gpu and report.gpu.has_switch else LinkType.SYS
                connect(device, switch, kind, slowest.bandwidth, slowest.latency / 2)
        if network and (alone := reports[ranks[0]].alone):
            nic = passive(machine, DeviceType.NIC, "")
            shared = sum(each.together.bandwidth for each in own.values() if each.together)
            connect(nic, network, LinkType.NET, max(shared, alone.bandwidth), alone.latency / 2)
            # The NIC must be slower than the switch, or the host's own traffic would be routed
            # through it.
            rate = min([alone.bandwidth, *(0.99 * each.bandwidth for each in inside)])
            for device in own:
                connect(device, nic, LinkType.PHB, rate)
        nvml.add_links({device: report.gpu for device, report in own.items() if report.gpu})
    cluster = Cluster()
    for machine in machines:
        cluster.add_machine(machine)
    return cluster
