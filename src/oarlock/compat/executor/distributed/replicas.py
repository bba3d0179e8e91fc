"""This runner is data parallelism in one process: each place runs a replica, and one update
follows.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.base.errors import ArgumentError, UsageError
from oarlock.compat.executor.inputs import Feeds, Inputs, is_batched, state_in, state_names
from oarlock.compat.executor.selection import Selection
from oarlock.compat.graph.metadata import Phase, static_meta
from oarlock.compat.graph.program import DEVICE, ROWS
from oarlock.compat.graph.scope import Scope
from oarlock.compat.graph.sequences import Sequences
from oarlock.compat.graph.state import lod_key
from oarlock.compat.graph.subgraphs import function_of, key_of, reached_from, subgraph
from oarlock.graph.program import InputRole, meta_of, nodes_in, origin_of


class InProcessReplicas:
    def __init__(
        self, selection: Selection, devices: Sequence[torch.device], averages: bool
    ) -> None:
        self._devices, self._averages = devices, averages
        self._feeds, self._names = Feeds(selection), state_names(selection)
        nodes = selection.nodes
        backward = [node for node in nodes if static_meta(node).of_parameters]
        self._fed = reached_from((x for x in nodes if meta_of(x).role is InputRole.BATCH), nodes)
        late = reached_from(backward, nodes).difference(backward)
        head = selection.head_for([*backward, *(self._fed - late)])
        if any(static_meta(each).phase is Phase.OPTIMIZE for each in head):
            raise UsageError("Replicas need all gradients before the first update.")
        tail = selection.without(head)
        self._carried = selection.carried(head, tail)
        self._head = function_of(subgraph(head, self._carried, {}))
        self._tail = function_of(rest := subgraph(tail, selection.results, selection.updates))
        self._read_later = rest.inputs.keys()
        #: A running metric passes from replica to replica. Batch norm keeps the first's statistics.
        self._passed_on = {
            k: x
            for k, x in selection.updates.items()
            if k in self._names and x in self._fed and x in head
        }
        statistics = (x for each in head if static_meta(each).effect for x in each.all_input_nodes)
        self._statistics = {
            meta_of(x).key for x in statistics if meta_of(x).role is InputRole.PARAMETER
        }

    def __call__(self, feed: Any, scope: Scope) -> tuple[list[Any], Mapping[str, Tensor]]:
        first_device = self._devices[0]
        state, shards = state_in(scope, self._names, first_device), self._shards(feed)
        outcomes, running = list[dict[fx.Node, Any]](), dict(state)
        for shard in shards:
            own = {
                name: each.to(shard[DEVICE], copy=bool(outcomes) and name in self._statistics)
                for name, each in running.items()
            }
            outcomes.append(dict(zip(self._carried, self._head(own | shard)[0], strict=True)))
            running |= {name: outcomes[-1][node] for name, node in self._passed_on.items()}
        rows = [each[ROWS] for each in shards]
        weights = [each / max(sum(rows), 1) if self._averages else 1 for each in rows]
        inputs = dict(shards[0])
        for variable in filter(is_batched, self._feeds.variables):
            for key in inputs.keys() & self._read_later & {variable.name, lod_key(variable.name)}:
                inputs[key] = _joined([each[key] for each in shards], first_device)
        for node in self._carried:
            inputs[key_of(node)] = self._merged(node, [each[node] for each in outcomes], weights)
        return self._tail(inputs | state | {DEVICE: first_device, ROWS: sum(rows)})

    def _merged(self, node: fx.Node, values: list[Any], weights: list[float]) -> Any:
        first_device = self._devices[0]
        if static_meta((origin := origin_of(node))[0]).of_parameters:
            terms = [x.to(first_device) * weight for x, weight in zip(values, weights, strict=True)]
            is_by_rows = nodes_in(origin[0].kwargs["sources"])[origin[1]] in self._fed
            return (
                _joined(terms, first_device) if is_by_rows else functools.reduce(torch.add, terms)
            )
        if node in self._passed_on.values():
            return values[-1].to(first_device)
        return _joined(values, first_device) if node in self._fed else values[0]

    def _shards(self, feed: Any) -> list[Inputs]:
        devices = self._devices
        if isinstance(feed, list | tuple):
            if not 0 < len(feed) <= len(devices):
                raise ArgumentError(f"There are {len(devices)} places, but {len(feed)} feeds.")
            return [*map(self._feeds.inputs, feed, devices)]
        whole = self._feeds.inputs(feed, devices[0])
        count = max(min(len(devices), whole[ROWS]), 1)
        bounds = [-(-whole[ROWS] * each // count) for each in range(count + 1)]
        return [
            dict(self._shard(whole, *x, device))
            for x, device in zip(itertools.pairwise(bounds), devices, strict=False)
        ]

    def _shard(
        self, whole: Inputs, start: int, end: int, device: torch.device
    ) -> Iterator[tuple[str, Any]]:
        yield from ((DEVICE, device), (ROWS, end - start))
        for variable in self._feeds.variables:
            tensor, lod = whole[variable.name], whole.get(lod_key(variable.name))
            first, last, levels = start, end, []
            if (
                is_batched(variable)
                and (len(lod.levels[0]) - 1 if lod else len(tensor)) != whole[ROWS]
            ):
                raise ArgumentError(
                    f"{variable.name} cannot be split, as it lacks {whole[ROWS]} examples."
                )
            for level in lod.levels if lod else ():
                levels.append([each - level[first] for each in level[first : last + 1]])
                first, last = level[first], level[last]
            yield variable.name, (tensor[first:last] if is_batched(variable) else tensor).to(device)
            if variable.lod:
                yield lod_key(variable.name), Sequences(levels, device) if lod else None


def _joined(values: Sequence[Any], device: torch.device) -> Any:
    if isinstance(values[0], Tensor):
        return torch.cat([torch.atleast_1d(each.detach()).to(device) for each in values])
    if not isinstance(values[0], Sequences):
        return values[0]
    levels = []
    for parts in zip(*(each.levels for each in values), strict=True):
        lengths = (end - start for each in parts for start, end in itertools.pairwise(each))
        levels.append([0, *itertools.accumulate(lengths)])
    return Sequences(levels, device)
