"""This module derives the cost model's constants: the rates that ranks really get of a cluster."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from oarlock.base.errors import ClusterError
from oarlock.cluster.cluster import Cluster
from oarlock.cluster.parts import DEFAULT_BANDWIDTH, Device
from oarlock.cluster.presets import PRESETS, Efficiency, preset_for
from oarlock.cluster.routes import bandwidth_of

#: A collective gets this share of a link's stated bandwidth: in a machine, and between two.
_INSIDE, _BETWEEN = 0.70, 0.85
#: One hop takes this many seconds, where the cluster does not say.
_HOP_INSIDE, _HOP_BETWEEN = 2e-6, 10e-6
#: The smallest operator takes this many seconds, on a CPU and on an accelerator.
_OVERHEADS = 2e-6, 6e-6
#: This share of a GPU's free memory is left for fragmentation, and for the plan's communicators.
_SPARE = 0.05
#: The driver, the context and the first communicator take so much, or this share of a small GPU.
_CONTEXT_BYTES, _MOST_FOR_CONTEXT = 2 * 2**30, 0.1
#: A step reaches these shares of the probe's rates: its operands are cold, and its ranks wait.
_MEASURED = Efficiency(matmuls=0.9, attention=0.5, memory=0.8, hidden=0)


@dataclass(frozen=True)
class KernelRates:
    """These are the compute rates of the slowest device, for which all others wait."""

    is_cpu: bool
    #: These are the FLOP/s of large matmuls in float32 and in 16-bit floats.
    flops: float
    half_flops: float
    #: These give fused attention's rate, and the data sheet's, as multiples of those.
    attention: float
    peak: float
    #: An elementwise operator reads and writes this many bytes a second.
    bandwidth: float
    #: This share of a collective on activations is hidden behind computation.
    hidden: float
    #: The smallest operator takes this many seconds.
    overhead: float


@dataclass(frozen=True)
class LinkRates:
    """These are the rates that the slowest of several groups gets while all communicate."""

    #: The smallest collective, or message, takes this many seconds.
    latency: float = 0.0
    #: One rank sends this many bytes a second while it receives as many.
    bandwidth: float = math.inf


def kernels_of(devices: Iterable[Device]) -> KernelRates:
    kinds = {_kernels(each) for each in devices}
    rates = (
        min(getattr(each, name) for each in kinds)
        for name in ("flops", "half_flops", "attention", "peak", "bandwidth", "hidden")
    )
    is_cpu, overhead = any(x.is_cpu for x in kinds), max(x.overhead for x in kinds)
    return KernelRates(is_cpu, *rates, overhead=overhead)  # type: ignore[misc]


def room_for_tensors(free: float) -> int:
    """Return the bytes that a rank may plan for, on a GPU that has so many free."""
    return int(free * (1 - _SPARE))


def default_limit(devices: Iterable[Device]) -> int:
    """Foresee the memory limit that a job on these devices would have by default."""

    def limit(device: Device) -> int:
        nbytes = _figure(device, "memory") * 2**30
        free = max(nbytes - _CONTEXT_BYTES, nbytes * (1 - _MOST_FOR_CONTEXT))
        return room_for_tensors(free) if device.is_accelerator else int(nbytes)

    return min(map(limit, devices))


def _kernels(device: Device) -> KernelRates:
    preset = preset_for(device.model, device.memory)
    like = preset or PRESETS["A100-80GB" if device.is_accelerator else "CPU"]
    efficiency = _MEASURED if device.measured else like.efficiency
    single = device.sp_gflops or (preset and preset.sp_gflops) or _figure(device, "hp_gflops")
    half = device.hp_gflops or (preset and preset.hp_gflops) or single
    # An unknown device is taken to have as many bytes for each FLOP as a common one.
    bandwidth = device.memory_bandwidth or like.memory_bandwidth * (
        1 if preset else half / like.hp_gflops
    )
    return KernelRates(
        not device.is_accelerator,
        single * 1e9 * efficiency.matmuls,
        half * 1e9 * efficiency.matmuls,
        efficiency.attention / efficiency.matmuls,
        1 / efficiency.matmuls,
        bandwidth * 1e9 * efficiency.memory,
        efficiency.hidden * device.is_accelerator,
        device.overhead * 1e-3 or _OVERHEADS[device.is_accelerator],
    )


def _figure(device: Device, name: str) -> float:
    if figure := getattr(device, name) or getattr(preset_for(device.model, device.memory), name, 0):
        return float(figure)
    raise ClusterError(
        f"Device {device.global_id} of machine {device.machine.id} has no {name}, and its model "
        f"({device.model!r}) is none of {', '.join(PRESETS)}. Planning needs one or the other."
    )


def ring_of(cluster: Cluster, groups: Sequence[Sequence[int]]) -> LinkRates:
    """Return the rates of ring collectives within each of these groups of devices.

    GPUs run several rings at once, so that a group leaves a machine through all its members' NICs.
    """
    if (size := len(groups[0])) == 1:
        return LinkRates()
    hops = [hop for group in groups for hop in _hops(cluster, group)]
    latencies = [_latency(cluster, *flows[0]) for flows in hops]
    latency = max(latencies) * math.log2(size)
    if cluster.devices[groups[0][0]].is_accelerator:
        latency = max(latency, sum(latencies) / len(groups) * (size - 1) / size)
    return LinkRates(latency, _slowest(cluster, hops))


def messages_of(cluster: Cluster, pairs: Sequence[tuple[int, int]]) -> LinkRates:
    """Return the rates of one message between each of these pairs of devices."""
    if not pairs:
        return LinkRates()
    latency = max(_latency(cluster, *pair) for pair in pairs)
    return LinkRates(latency, _slowest(cluster, [[pair] for pair in pairs]))


def _hops(cluster: Cluster, group: Sequence[int]) -> list[list[tuple[int, int]]]:
    """Return each step around the ring, as the pairs of devices that share its bytes."""
    devices, members = cluster.devices, defaultdict(list)
    for id in group:
        members[devices[id].machine].append(id)
    hops = []
    for source, target in zip(group, [*group[1:], group[0]], strict=True):
        here, there = devices[source].machine, devices[target].machine
        is_spread = here is not there and devices[source].is_accelerator
        rails = zip(members[here], members[there], strict=False)
        hops.append(list(rails) if is_spread else [(source, target)])
    return hops


def _slowest(cluster: Cluster, hops: Sequence[Sequence[tuple[int, int]]]) -> float:
    """Return the bytes a second of the slowest hop, when all that use a link share it."""
    loads, widths = Counter[Hashable](), dict[Hashable, float]()
    for flows in hops:
        for pair in flows:
            source, target = (cluster.devices[id] for id in pair)
            share = (
                1 if source.measured else _INSIDE if source.machine is target.machine else _BETWEEN
            )
            route = {link: bandwidth_of(link) for link in cluster.routes.between(*pair)}
            for link, bandwidth in route.items() or [(pair, DEFAULT_BANDWIDTH)]:
                loads[link] += 1 / len(flows)  # type: ignore[assignment]
                widths[link] = bandwidth * 1e9 * share
    return min(widths[link] / load for link, load in loads.items())


def _latency(cluster: Cluster, source: int, target: int) -> float:
    is_inside = cluster.devices[source].machine is cluster.devices[target].machine
    stated = sum(link.latency for link in cluster.routes.between(source, target))
    return stated * 1e-3 or (_HOP_INSIDE if is_inside else _HOP_BETWEEN)
