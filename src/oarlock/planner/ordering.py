"""Which device takes which place in a mesh."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from oarlock.cluster.cluster import Cluster
from oarlock.cluster.placement.place import MOST_PLACED_DEVICES, place_on
from oarlock.cluster.routes import Matrix
from oarlock.cluster.volumes import sent_by
from oarlock.planner.hardware import Hardware
from oarlock.planner.plans import Traffic
from oarlock.planner.prediction import Prediction
from oarlock.program.program import Message

#: Of more ranks than this, the mesh is only laid along the cluster's levels.
MOST_PLACED_RANKS = 1024


def by_nearness(cluster: Cluster) -> list[int]:
    """The devices that run ranks. A mesh's last axis then lies on the fastest links."""
    ids = [each.global_id for each in cluster.get_all_devices()]
    if cluster.routes.is_listed_by_nearness or not 2 < len(ids) <= MOST_PLACED_DEVICES:
        return ids
    costs = 1 / cluster.routes.bandwidths(ids)
    if np.ptp(costs[~np.eye(len(ids), dtype=bool)]) == 0:
        return ids
    from oarlock.cluster.placement import hierarchy  # late: SciPy takes half a second to load

    return [ids[each] for each in hierarchy.by_nearness(costs)]


def traffic_in(mesh: Sequence[int], collectives: Iterable[Traffic]) -> Matrix:
    """Between the places of a mesh, row by row."""
    places = np.arange(np.prod(mesh)).reshape(mesh)
    traffic = np.zeros((places.size, places.size))
    for each in collectives:
        _add(traffic, places, each.collective, each.axis, each.nbytes)
    return traffic


def traffic_of(prediction: Prediction) -> Matrix:
    choices, size = prediction.choices, prediction.hardware.size
    stages, traffic = np.arange(size).reshape(choices.stages, *choices.mesh), np.zeros((size, size))
    for places, collectives in zip(stages, prediction.collectives(), strict=True):
        for (name, axis), (_, nbytes) in collectives.items():
            _add(traffic, places, name, axis, nbytes)
    for source, target, nbytes in prediction.messages():
        traffic[stages[source], stages[target]] += nbytes * choices.micro_batches
        traffic[stages[target], stages[source]] += (
            nbytes * choices.micro_batches * prediction.workload.trains
        )
    return traffic


def placed(hardware: Hardware, traffic: Matrix) -> Hardware:
    devices = place_on(traffic, hardware.cluster, hardware.devices)
    return replace(hardware, devices=tuple(devices))


def well_placed(prediction: Prediction) -> Prediction:
    """Placement knows nothing of overlap or of shared links, so it has to prove itself."""
    hardware = prediction.hardware
    if not 2 < hardware.size <= MOST_PLACED_RANKS:
        return prediction
    moved = replace(prediction, hardware=placed(hardware, traffic_of(prediction)))
    return moved if moved.seconds < 0.995 * prediction.seconds else prediction


def _add(traffic: Matrix, places: np.ndarray, name: str, axis: int, nbytes: int) -> None:
    groups = np.moveaxis(places, axis, -1).reshape(-1, places.shape[axis])
    message = Message(name, tuple(range(groups.shape[1])), nbytes)
    for source in message.ranks:
        for target, sent in sent_by(message, source).items():
            traffic[groups[:, source], groups[:, target]] += sent
