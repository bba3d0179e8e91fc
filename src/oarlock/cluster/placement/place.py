"""`place` works out which devices may be used, and what it costs to send between them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from oarlock.base.errors import ArgumentError, ArgumentTypeError, PlacementError, unknown_name
from oarlock.base.sizes import parse_size
from oarlock.cluster.cluster import Cluster
from oarlock.cluster.parts import Device, DeviceType
from oarlock.cluster.routes import Matrix

MOST_PLACED_DEVICES = 4096
_REQUIREMENTS = ("device_type", "memory")


def place(
    traffic: npt.ArrayLike,
    cluster: Cluster,
    requirements: Sequence[Mapping[str, Any]] | None = None,
) -> list[int]:
    """Return each rank's device, as a global id, minimising the sum of bytes over bandwidth.

    GPUs outside `CUDA_VISIBLE_DEVICES` are not used.

    Args:
        traffic: At `[i, j]`, the bytes that rank `i` sends to rank `j`.
        requirements: For each rank, its `device_type` and its `memory` in bytes, if it has any.
            By default a rank takes any accelerator or, if the cluster has none, any CPU.
    """
    matrix = _checked_traffic(traffic)
    if not isinstance(cluster, Cluster):
        raise ArgumentTypeError(f"Expected a Cluster, not {cluster!r}. Cluster.parse makes one.")
    needs = [{}] * len(matrix) if requirements is None else list(requirements)
    if len(needs) != len(matrix):
        raise ArgumentError(f"There are requirements for {len(needs)} of {len(matrix)} ranks.")
    devices = [x for x in cluster.devices.values() if x.can_run_a_rank and not is_occupied(x)]
    kinds = {(need.get("device_type"), need.get("memory", 0)): need for need in needs}
    suits = {kind: _suitable(cluster, devices, need) for kind, need in kinds.items()}
    allowed = np.array([suits[need.get("device_type"), need.get("memory", 0)] for need in needs])
    usable = np.flatnonzero(allowed.any(axis=0))
    ids = [devices[each].global_id for each in usable]
    return place_on(matrix, cluster, ids, allowed[:, usable])


def place_on(
    traffic: Matrix,
    cluster: Cluster,
    ids: Sequence[int],
    allowed: npt.NDArray[np.bool_] | None = None,
) -> list[int]:
    from oarlock.cluster.placement.assign import assign  # late: SciPy takes half a second to load

    if len(ids) > MOST_PLACED_DEVICES:
        raise ArgumentError(f"Ranks are placed on up to {MOST_PLACED_DEVICES} devices: {cluster}.")
    assignment = None
    if len(ids) >= len(traffic):
        allowed = np.ones((len(traffic), len(ids)), bool) if allowed is None else allowed
        assignment = assign(traffic, 1 / cluster.routes.bandwidths(ids), allowed)
    if assignment is None:
        hidden = sum(map(is_occupied, cluster.devices.values()))
        hint = f" CUDA_VISIBLE_DEVICES hides {hidden}." if hidden else ""
        raise PlacementError(
            f"{len(traffic)} ranks cannot each have a device of the type and memory that they "
            f"need. The cluster has {cluster}, and {len(ids)} of its devices suit some rank.{hint}"
        )
    return [ids[each] for each in assignment]


def is_occupied(device: Device) -> bool:
    """Return whether `CUDA_VISIBLE_DEVICES` hides the device.

    As in Paddle, the variable holds for every machine, and hides nothing if it is empty.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if not visible or not all(each.lstrip("-").isdecimal() for each in visible):
        return False
    return device.type is DeviceType.GPU and device.local_id not in map(int, visible)


def _suitable(cluster: Cluster, devices: Sequence[Device], need: Mapping[str, Any]) -> list[bool]:
    if unknown := [name for name in need if name not in _REQUIREMENTS]:
        raise unknown_name("requirement", unknown[0], _REQUIREMENTS)
    of_type = set(cluster.get_all_devices(need.get("device_type")))
    nbytes = parse_size(need["memory"], "memory") if need.get("memory") else 0
    return [x in of_type and (not x.memory or x.memory * 2**30 >= nbytes) for x in devices]


def _checked_traffic(traffic: npt.ArrayLike) -> Matrix:
    try:
        matrix = np.array(traffic, dtype=float)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"traffic must be a matrix of numbers: {error}") from None
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
        raise ArgumentError(f"traffic must be ranks by ranks, not of shape {list(matrix.shape)}.")
    if len(faults := np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)))):
        where = tuple(faults[0].tolist())
        raise ArgumentError(f"traffic{list(where)} is {matrix[where]}, not a number of bytes.")
    np.fill_diagonal(matrix, 0)
    return matrix
