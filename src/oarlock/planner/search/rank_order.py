"""Which device takes which place in a mesh."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from oarlock.cluster import rates
from oarlock.cluster.cluster import Cluster
from oarlock.cluster.placement.place import MOST_PLACED_DEVICES, place_on
from oarlock.cluster.routes import Matrix
from oarlock.cluster.volumes import sent_by
from oarlock.graph.program import Message
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.prediction import Prediction
from oarlock.planner.plans import Traffic

#: Of more ranks than this, the mesh is only laid along the cluster's levels.
MOST_PLACED_RANKS = 1024
#: Measured devices of one kind differ by this much.
_AS_FAST = 0.8
_Part: TypeAlias = tuple[npt.ArrayLike, npt.ArrayLike, npt.ArrayLike]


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


def best_of(cluster: Cluster, ids: Sequence[int], mesh: Sequence[int]) -> list[int]:
    """For a mesh that needs only some of these devices: the fastest, and of those the nearest."""
    if (size := math.prod(mesh)) >= len(ids) or cluster.routes.is_listed_by_nearness:
        return list(ids[:size])
    speeds = {id: rates.kernels_of([cluster.devices[id]]).half_flops for id in ids}
    slowest = _AS_FAST * sorted(speeds.values())[-size]
    chosen = [id for id in ids if speeds[id] >= slowest]
    if len(chosen) <= MOST_PLACED_RANKS:
        typical = (Traffic("all_reduce", axis, 1, 1000 * 10**axis) for axis in range(len(mesh)))
        chosen = place_on(flows_in(mesh, typical).as_matrix(size), cluster, chosen)
    return chosen[:size]


class Flows(NamedTuple):
    """Bytes between places of a mesh, counted row by row. A pair may come up more than once."""

    sources: npt.NDArray[np.intp]
    targets: npt.NDArray[np.intp]
    nbytes: Matrix

    @staticmethod
    def joined(parts: Iterable[_Part]) -> "Flows":
        nothing = np.zeros(0, np.intp), np.zeros(0, np.intp), 0.0
        columns = zip(*(np.broadcast_arrays(*each) for each in (nothing, *parts)), strict=True)
        return Flows(*(np.concatenate([x.ravel() for x in column]) for column in columns))

    def as_matrix(self, size: int) -> Matrix:
        matrix = np.zeros((size, size))
        np.add.at(matrix, (self.sources, self.targets), self.nbytes)
        return matrix


def flows_in(mesh: Sequence[int], collectives: Iterable[Traffic]) -> Flows:
    places = np.arange(np.prod(mesh)).reshape(mesh)
    return Flows.joined(
        part for x in collectives for part in _sent(places, x.collective, x.axis, x.nbytes)
    )


def flows_of(prediction: Prediction) -> Flows:
    choices, parts = prediction.choices, list[_Part]()
    stages = np.arange(prediction.hardware.size).reshape(choices.stages, *choices.mesh)
    for places, collectives in zip(stages, prediction.collectives(), strict=True):
        for (name, axis), (_, nbytes) in collectives.items():
            parts += _sent(places, name, axis, nbytes)
    for source, target, each in prediction.messages():
        parts.append((stages[source], stages[target], sent := each * choices.micro_batches))
        parts.append((stages[target], stages[source], sent * prediction.workload.trains))
    return Flows.joined(parts)


def placed(hardware: Hardware, flows: Flows) -> Hardware:
    devices = place_on(flows.as_matrix(hardware.size), hardware.cluster, hardware.devices)
    return replace(hardware, devices=tuple(devices))


def well_placed(prediction: Prediction) -> Prediction:
    """Placement knows nothing of overlap or of shared links, so it has to prove itself."""
    hardware = prediction.hardware
    if not 2 < hardware.size <= MOST_PLACED_RANKS:
        return prediction
    moved = replace(prediction, hardware=placed(hardware, flows_of(prediction)))
    return moved if moved.seconds < 0.995 * prediction.seconds else prediction


def _sent(places: npt.NDArray[np.intp], name: str, axis: int, nbytes: int) -> Iterator[_Part]:
    groups = np.moveaxis(places, axis, -1).reshape(-1, places.shape[axis])
    message = Message(name, tuple(range(groups.shape[1])), nbytes)
    for source in message.ranks:
        sent = sent_by(message, source)
        yield groups[:, [source]], groups[:, list(sent)], np.array([*sent.values()], float)
