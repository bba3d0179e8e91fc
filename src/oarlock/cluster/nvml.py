"""NVML tells which GPUs are joined by NVLink. Asking it needs the `nvidia-ml-py` package."""

import contextlib
import importlib
import importlib.util
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from oarlock.cluster.parts import Device, Link, LinkType

#: A collective gets this many GB/s of a link in one direction: 70% of NVLink 2's to 4's 25.
_LINK_BANDWIDTH = 17.5


class Gpu(NamedTuple):
    bus_id: str
    #: This counts the links that lead to each other GPU, by bus id.
    links: Counter[str]
    has_switch: bool


def describe(device: torch.device) -> Gpu | None:
    if importlib.util.find_spec("pynvml") is None:
        return None
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return read(importlib.import_module("pynvml"), uuid)


def read(nvml: Any, uuid: str) -> Gpu | None:
    """Return the GPU's NVLinks, or None if NVML does not know it, as with a MIG slice."""
    with contextlib.ExitStack() as session, contextlib.suppress(nvml.NVMLError):
        nvml.nvmlInit()
        session.callback(nvml.nvmlShutdown)
        handle, links, has_switch = nvml.nvmlDeviceGetHandleByUUID(uuid), Counter[str](), False
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            with contextlib.suppress(nvml.NVMLError):  # a link that this GPU does not have
                if not nvml.nvmlDeviceGetNvLinkState(handle, link):
                    continue
                kind = nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link)
                if kind == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                    has_switch = True
                else:
                    links[nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId] += 1
        return Gpu(nvml.nvmlDeviceGetPciInfo(handle).busId, links, has_switch)
    return None


def add_links(gpus: Mapping[Device, Gpu]) -> None:
    """Add one machine's NVLinks. An all-reduce among all its GPUs shows only the slowest pair."""
    for source, gpu in gpus.items():
        for target, other in gpus.items():
            if count := gpu.links[other.bus_id]:
                source.machine.add_link(Link(source, target, LinkType.NVL, count * _LINK_BANDWIDTH))
