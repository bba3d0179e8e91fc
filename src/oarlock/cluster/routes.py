"""Traffic between two devices takes their direct link, or else the widest route."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from oarlock.base.errors import ArgumentError
from oarlock.cluster.parts import DEFAULT_BANDWIDTH, Device, DeviceType, Link

Matrix = npt.NDArray[np.float64]
#: The limit is there because routes are kept for all pairs.
MOST_ROUTED_DEVICES = 8192


def bandwidth_of(link: Link) -> float:
    return link.bandwidth or DEFAULT_BANDWIDTH


class Routes:
    is_listed_by_nearness = False

    def __init__(
        self, devices: Mapping[int, Device], links: Mapping[tuple[int, int], Link]
    ) -> None:
        self._devices, self._links = devices, links
        self._ids = list(devices)
        self._index = {id: index for index, id in enumerate(devices)}

    def between(self, source: int, target: int) -> list[Link]:
        """Return the links of the route, which is empty if there is none."""
        if link := self._links.get((source, target)):
            return [link]
        stops = self._stops(source, target)
        return [self._links[pair] for pair in itertools.pairwise(stops)]

    def bandwidths(self, ids: Sequence[int]) -> Matrix:
        """Return the GB/s from each of these devices to each, while nobody else sends."""
        matrix, position = self._widths(ids), {id: index for index, id in enumerate(ids)}
        matrix[matrix == 0] = DEFAULT_BANDWIDTH
        for (source, target), link in self._links.items():
            if source in position and target in position:
                matrix[position[source], position[target]] = bandwidth_of(link)
        np.fill_diagonal(matrix, np.inf)
        return matrix

    def _widths(self, ids: Sequence[int]) -> Matrix:
        rows = [self._index[id] for id in ids]
        return self._widest[0][np.ix_(rows, rows)]

    def _stops(self, source: int, target: int) -> list[int]:
        widths, via = self._widest
        pair = self._index[source], self._index[target]
        if not widths[pair]:
            return []
        if via[pair] < 0:
            return [source, target]
        relay = self._ids[via[pair]]
        return self._stops(source, relay) + self._stops(relay, target)[1:]

    @functools.cached_property
    def _widest(self) -> tuple[Matrix, npt.NDArray[np.int16]]:
        """These matrices give, for each pair, the bandwidth of its best route and a relay on it.

        Each relay in turn joins all that reach it to all that it reaches, and is taken out unless a
        rank could run on it. Relays with few links go first, so that only the core of a network has
        many pairs to join.
        """
        if (count := len(self._ids)) > MOST_ROUTED_DEVICES:
            raise ArgumentError(
                f"Routes are found for up to {MOST_ROUTED_DEVICES} devices, NICs and switches, and "
                f"this cluster has {count}. Describe it in the short form."
            )
        widths, via = np.zeros((count, count)), np.full((count, count), -1, np.int16)
        for (source, target), link in self._links.items():
            widths[self._index[source], self._index[target]] = bandwidth_of(link)
        has_accelerators = any(each.is_accelerator for each in self._devices.values())
        passive = [DeviceType.NIC, DeviceType.UNKNOWN, *[DeviceType.CPU] * has_accelerators]
        relays = [self._index[id] for id, each in self._devices.items() if each.type in passive]
        is_left, degrees = np.ones(count, bool), np.count_nonzero(widths, axis=1)
        for relay in sorted(relays, key=degrees.__getitem__):
            is_left[relay] = self._devices[self._ids[relay]].type is DeviceType.CPU
            sources = np.flatnonzero(widths[:, relay] * is_left)
            targets = np.flatnonzero(widths[relay] * is_left)
            pairs = np.ix_(sources, targets)
            through = np.minimum.outer(widths[sources, relay], widths[relay, targets])
            via[pairs] = np.where(through > widths[pairs], relay, via[pairs])
            widths[pairs] = np.maximum(through, widths[pairs])
        return widths, via


class StarRoutes(Routes):
    """A uniform cluster of any size routes through a switch in each machine, and one between."""

    is_listed_by_nearness = True

    def _widths(self, ids: Sequence[int]) -> Matrix:
        machines = np.array([self._devices[id].machine.id for id in ids])
        inside, outside = (
            bandwidth_of(self._links[0, hub]) for hub in (self._hubs[0][0], self._hubs[0][-1])
        )
        return np.where(machines[:, None] == machines, float(inside), float(outside))

    def _stops(self, source: int, target: int) -> list[int]:
        is_inside = self._devices[source].machine is self._devices[target].machine
        return [source, self._hubs[source][0 if is_inside else -1], target]

    @functools.cached_property
    def _hubs(self) -> dict[int, list[int]]:
        hubs: dict[int, list[int]] = {}
        for source, target in self._links:
            hubs.setdefault(source, []).append(target)
        return hubs
