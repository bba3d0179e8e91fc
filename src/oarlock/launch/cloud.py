"""These functions read a job's hosts and ranks from the variables of Paddle's cloud."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.base import environment, host, network
from oarlock.base.errors import ArgumentError

_FIRST_PORT = 6170


@dataclass(frozen=True)
class Trainer:
    """A trainer is one rank, with its endpoint and its GPUs."""

    rank: int
    endpoint: str
    gpus: list[str]


@dataclass(frozen=True)
class Pod:
    """A pod is one host, with its trainers."""

    rank: int
    addr: str
    port: int
    trainers: list[Trainer]

    @property
    def id(self) -> int:
        return self.rank

    @property
    def gpus(self) -> list[str]:
        return [gpu for each in self.trainers for gpu in each.gpus]


@dataclass(frozen=True)
class CloudCluster:
    """A cloud cluster lists the pods of a job."""

    pods: list[Pod]

    def trainers_endpoints(self) -> list[str]:
        return [each.endpoint for pod in self.pods for each in pod.trainers]

    def trainers_nranks(self) -> int:
        return len(self.trainers_endpoints())

    def pods_endpoints(self) -> list[str]:
        return [network.endpoint(pod.addr, pod.port) for pod in self.pods]

    def pods_nranks(self) -> int:
        return len(self.pods)

    def get_pod_by_id(self, pod_id: int | str) -> Pod | None:
        return next((pod for pod in self.pods if str(pod.id) == str(pod_id)), None)


def get_cloud_cluster(
    args_node_ips: str | None,
    args_node_ip: str | None,
    args_port: int | None,
    selected_devices: Sequence[Any],
) -> tuple[CloudCluster, Pod]:
    """Return the job's hosts, with a trainer for each device, and this host.

    It needs `PADDLE_TRAINERS`, `POD_IP`, `PADDLE_TRAINER_ID` (here the host's rank) and
    `TRAINER_PORTS_NUM`. The first two override the arguments, with a warning.
    """
    addresses, own = _split(_required("PADDLE_TRAINERS")), _required("POD_IP")
    for given, found in ((args_node_ips, addresses), (args_node_ip, [own])):
        if given and _split(given) not in (found, [network.LOOPBACK]):
            warnings.warn(f"The cloud's {','.join(found)} overrides {given}.", stacklevel=2)
    rank, ports = (_count(name) for name in ("PADDLE_TRAINER_ID", "TRAINER_PORTS_NUM"))
    if listed := _split(os.environ.get("DISTRIBUTED_TRAINER_ENDPOINTS", "")):
        if len(listed) != len(addresses) * ports:
            raise ArgumentError(
                f"DISTRIBUTED_TRAINER_ENDPOINTS has {len(listed)} entries, not {ports} for each of "
                f"{len(addresses)} hosts."
            )
        endpoints = [listed[start : start + ports] for start in range(0, len(listed), ports)]
    else:
        has_own_ports = (
            addresses[1:] and ports >= len(selected_devices) and "PADDLE_PORT" in os.environ
        )
        first = _count("PADDLE_PORT") if has_own_ports else args_port or _FIRST_PORT
        endpoints = _counting_up(addresses, first, len(selected_devices))
    return _cluster(addresses, endpoints, selected_devices, rank)


def get_cluster_and_pod(args: Any) -> tuple[CloudCluster, Pod]:
    """Call `get_cloud_cluster` if `args.use_paddlecloud` is set and there are several trainers.

    Otherwise it goes by `args.cluster_node_ips`, `node_ip`, `started_port` and `selected_devices`.
    """
    devices = args.selected_devices or host.visible_gpus() or ["0"]
    devices = _split(devices) if isinstance(devices, str) else devices
    if args.use_paddlecloud and environment.world_size() != 1:
        return get_cloud_cluster(args.cluster_node_ips, args.node_ip, args.started_port, devices)
    if args.node_ip not in (addresses := _split(args.cluster_node_ips)):
        raise ArgumentError(f"node_ip {args.node_ip!r} is none of {', '.join(addresses)}.")
    endpoints = _counting_up(addresses, args.started_port or _FIRST_PORT, len(devices))
    return _cluster(addresses, endpoints, devices, addresses.index(args.node_ip))


def _cluster(
    addresses: list[str], endpoints: list[list[str]], devices: Sequence[Any], own: int
) -> tuple[CloudCluster, Pod]:
    if own >= len(addresses):
        raise ArgumentError(f"This host's rank is {own}, but there are {len(addresses)} hosts.")
    if not 0 < len(devices) <= len(endpoints[0]):
        raise ArgumentError(f"A host has {len(endpoints[0])} ports for {len(devices)} devices.")
    pods = []
    for rank, (address, listed) in enumerate(zip(addresses, endpoints, strict=True)):
        process_ids = enumerate(zip(listed, devices, strict=False), rank * len(devices))
        trainers = [
            Trainer(number, endpoint, [str(device)]) for number, (endpoint, device) in process_ids
        ]
        pods.append(
            Pod(rank, address, environment.parse_endpoint(listed[0], "An endpoint")[1], trainers)
        )
    return CloudCluster(pods), pods[own]


def _counting_up(addresses: list[str], first: int, count: int) -> list[list[str]]:
    return [[network.endpoint(each, first + x) for x in range(count)] for each in addresses]


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _required(name: str) -> str:
    if not (text := os.environ.get(name, "").strip()):
        raise ArgumentError(f"The variable {name} is not set, as it would be in Paddle's cloud.")
    return text


def _count(name: str) -> int:
    if not (text := _required(name)).isdecimal():
        raise ArgumentError(f"{name} must be a whole number, not {text!r}.")
    return int(text)
