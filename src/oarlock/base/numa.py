"""A rank runs on the CPUs of its GPU's NUMA node, so that its memory lies there too."""

import contextlib
import os
from pathlib import Path

#: A rank is not bound if that would leave it less than this fraction of its share of the CPUs.
_LEAST_SHARE = 1 / 2


def cpus_near(pci_address: str, sysfs: Path = Path("/sys")) -> list[int]:
    """Return the CPUs of a device's NUMA node that this process may use, if Linux knows them."""
    try:
        node = int((sysfs / "bus/pci/devices" / pci_address / "numa_node").read_text())
        ranges = (sysfs / f"devices/system/node/node{node}/cpulist").read_text().strip()
    except (OSError, ValueError):  # A device without a node has the number -1.
        return []
    ends = ([*map(int, each.split("-"))] for each in ranges.split(",") if each)
    near = {cpu for each in ends for cpu in range(each[0], each[-1] + 1)}
    return sorted(near & os.sched_getaffinity(0))


def bind(cpus: list[int], sharers: int, ranks_on_host: int) -> None:
    """Bind all threads of this process to `cpus`, which `sharers` of the host's ranks share."""
    if not cpus:
        return
    share = len(os.sched_getaffinity(0)) / ranks_on_host
    if len(cpus) / sharers >= _LEAST_SHARE * share:
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # The thread has ended, or a sandbox forbids it.
                os.sched_setaffinity(int(thread.name), cpus)
