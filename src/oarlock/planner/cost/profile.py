"""What each layer costs its fullest rank, read off that rank's program for one micro-batch.

The data axis's work on weights and gradients is left out. It follows from their sizes, so that one
profile serves for any number of replicas and stages, and any ZeRO level.
"""

import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
from torch import fx

from oarlock.cluster.routes import Matrix
from oarlock.graph.analysis import memory
from oarlock.graph.analysis.layers import Layers, forward_calls, parameters_read
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import (
    RunsOn,
    is_input_or_working_copy,
    meta_of,
    name_of,
    origin_of,
    runs_on,
    type_of,
)
from oarlock.planner.cost.memory import workspace_of
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.stage_sharding import StageSharding, sum_of_gradients
from oarlock.spmd import collectives
from oarlock.spmd.partition import partition
from oarlock.spmd.passes import optimize
from oarlock.spmd.pipeline.stages import free_nodes
from oarlock.spmd.placement import REPLICATED, MeshCoordinate, Placements, replaced
from oarlock.spmd.use_def import type_of_value


@dataclass(frozen=True)
class Profile:
    """Each array has an entry for each layer."""

    names: list[str]
    #: By parameter, the captured layer that reads it first.
    homes: dict[str, int]
    #: By collective and axis, for a micro-batch: how many there are, and their bytes.
    calls: list[Counter[tuple[str, int]]]
    volumes: list[Counter[tuple[str, int]]]

    #: Seconds for each micro-batch, and the parts of those that collectives and recomputing take.
    forward: Matrix
    backward: Matrix
    talking: Matrix
    recomputing: Matrix
    #: Seconds once a step: apart from the update, and of the update of all its weights.
    once: Matrix
    update: Matrix

    #: Bytes for each micro-batch: kept for backward, kept for all layers' backward, needed besides
    #: while it runs, and taken in from the layers before.
    kept: Matrix
    shared: Matrix
    transient: Matrix
    crossing: Matrix
    #: Bytes for the whole step, other than the below.
    lasting: Matrix

    #: Bytes of its weights: as stored, as used, and of these the ones that are casts.
    stored: Matrix
    used: Matrix
    cast: Matrix
    #: Of weights that an earlier layer holds, as stored and as used.
    borrowed: Matrix
    #: Of its gradients: summed, and as a micro-batch makes them. Of the optimizer's state.
    gradients: Matrix
    terms: Matrix
    state: Matrix
    #: Of its largest weight; and how many weights and buckets there are.
    largest: Matrix
    tensors: Matrix
    buckets: Matrix


_ARRAYS = [each.name for each in dataclasses.fields(Profile) if each.type is Matrix]


def profile_of(
    stage: StageSharding, costs: CostModel, layers: Layers, bucket_bytes: int
) -> Profile:
    profiler = _Profiler(stage, costs, layers, bucket_bytes)
    profiler.add_weights()
    profiler.add_seconds()
    profiler.add_activations()
    profiler.add_crossings()
    names, likes = zip(*stage.workload.all_layers(layers), strict=True)
    profile = profiler.profile
    return dataclasses.replace(
        profile,
        names=list(names),
        calls=[profile.calls[each] for each in likes],
        volumes=[profile.volumes[each] for each in likes],
        **{name: getattr(profile, name)[list(likes)] for name in _ARRAYS},
    )


class _Profiler:
    def __init__(
        self, stage: StageSharding, costs: CostModel, layers: Layers, bucket_bytes: int
    ) -> None:
        self._stage, self._costs, self._layers = stage, costs, layers
        self._problem, self._use_def = stage.problem, stage.problem.use_def
        self._sharding = stage.sharding(bucket_bytes)
        coordinate = MeshCoordinate.first(self._problem.mesh)
        self._local = partition(self._use_def, self._sharding, coordinate, self._problem.device)
        optimize(self._local, overlaps=False, keeps_buffers=False)
        calls, volumes = ([Counter[tuple[str, int]]() for _ in layers.names] for _ in range(2))
        arrays = {name: np.zeros(len(layers.names)) for name in _ARRAYS}
        self.profile = Profile(layers.names, {}, calls, volumes, **arrays)
        #: A conversion belongs to the layer that needs it.
        self._layer: dict[fx.Node, int] = {}
        layer = 0
        for node in reversed(list(self._local.calls())):
            layer = layers.index_of(origin) if (origin := meta_of(node).origin) else layer
            self._layer[node] = layer
        sums = {sum_of_gradients(self._use_def, each) for each in self._use_def.inputs}
        self._on_state = {x for x in self._layer if self._is_on_state(x, sums)}

    def add_weights(self) -> None:
        profile, use_def, traits = self.profile, self._use_def, self._problem.optimizer
        readers: dict[fx.Node, set[int]] = {}
        for node in forward_calls(use_def.program):
            for source in (x for x in node.all_input_nodes if is_input_or_working_copy(x)):
                for key in parameters_read(node if source.op == "placeholder" else source):
                    layer = self._layers.index_of(node)
                    readers.setdefault(use_def.program.inputs[key], set()).add(layer)
        for node in use_def.inputs:
            key, stored = meta_of(node).key, self._bytes(node)
            if key not in use_def.program.outputs.gradients and node not in readers:
                profile.lasting[0] += stored
                continue
            profile.homes[key] = home = min(readers.get(node, [0]))
            cast = sum(self._bytes(each) for each in node.users if meta_of(each).is_working_copy)
            profile.stored[home] += stored
            profile.used[home] += cast or stored
            profile.cast[home] += cast
            profile.borrowed[sorted(readers.get(node, []))[1:]] += stored + cast
            profile.largest[home] = max(profile.largest[home], stored)
            profile.tensors[home] += 1
            share = (cast or stored) / self._sharding.bucket_bytes
            profile.buckets[home] += share if share < collectives.UNBUCKETED_FRACTION else 1
            if key in use_def.program.outputs.gradients:
                total, parameter_sharding = (
                    sum_of_gradients(use_def, node),
                    self._sharding.parameter_sharding(node),
                )
                whole = [self._without_data_axis(each) for each in parameter_sharding]
                updated = type_of(node).nbytes * self._costs.share(whole[1])
                term = type_of(total.all_input_nodes[0] if total else node).dtype
                profile.gradients[home] += updated
                profile.terms[home] += updated * term.itemsize / type_of(node).dtype.itemsize
                profile.state[home] += updated * traits.state[key]
                profile.update[home] += self._costs.update(key, type_of(node).nbytes, *whole)

    def add_seconds(self) -> None:
        profile = self.profile
        for node, layer in self._layer.items():
            if node in self._on_state:
                continue
            seconds = self._costs.call(node, self._sharding)
            if runs_on(node) is not RunsOn.EVERY and node.target not in pipeline_ops.COLLECTING:
                profile.once[layer] += seconds
                continue
            (profile.backward if meta_of(node).backward else profile.forward)[layer] += seconds
            if resharding := meta_of(node).resharding:
                profile.talking[layer] += seconds
                profile.calls[layer][kind := (name_of(node.target), resharding.axis)] += 1
                profile.volumes[layer][kind] += resharding.nbytes
            elif (origin := meta_of(node).origin) and meta_of(origin).recomputes:
                profile.recomputing[layer] += seconds

    def add_activations(self) -> None:
        profile, owner = self.profile, memory.owners(self._local)
        apart = self._on_state | {x for x in self._layer if runs_on(x) is not RunsOn.EVERY}
        readers: dict[fx.Node, set[int]] = {}
        for node in (each for each in self._layer if meta_of(each).backward):
            for source in node.all_input_nodes:
                readers.setdefault(owner[source], set()).add(self._layer[node])
        for value in set(owner.values()):
            maker = origin_of(value)[0]
            if maker not in self._layer or isinstance(meta_of(value).type, list | None):
                continue
            if maker in apart:
                if maker not in self._on_state:
                    profile.lasting[self._layer[maker]] += type_of(value).nbytes
            elif value in readers and not meta_of(maker).backward:
                if len(readers[value]) > 1 and self._is_of_data(maker):
                    profile.shared[:] += type_of(value).nbytes
                else:
                    profile.kept[max(readers[value])] += type_of(value).nbytes
        held = profile.kept.cumsum() + profile.shared
        for node, nbytes in memory.bytes_in_use(self._local, besides=apart):
            if (layer := self._layer.get(node)) is not None:
                needed = nbytes + workspace_of(self._problem, node) - held[layer]
                profile.transient[layer] = max(profile.transient[layer], needed)

    def add_crossings(self) -> None:
        use_def, free, index_of = self._use_def, self._free, self._layers.index_of
        for value, uses in use_def.uses.items():
            if value[0] in use_def.ops and value[0] not in free and not meta_of(value[0]).backward:
                reach = (index_of(x.node) for x in uses if x.node in use_def.ops)
                share = self._costs.share(self._sharding.of_value(value))
                passed = slice(index_of(value[0]) + 1, max(reach, default=0) + 1)
                self.profile.crossing[passed] += type_of_value(value).nbytes * share

    @functools.cached_property
    def _free(self) -> set[fx.Node]:
        return free_nodes(self._use_def.program, self.profile.homes)

    def _is_of_data(self, node: fx.Node) -> bool:
        return meta_of(node).origin in self._free

    def _is_on_state(self, node: fx.Node, sums: set[fx.Node | None]) -> bool:
        if origin := meta_of(node).origin:
            return meta_of(origin).is_working_copy or origin in sums
        resharding = meta_of(node).resharding
        is_on_data_axis = resharding is not None and resharding.axis == self._stage.data_axis
        return is_on_data_axis and self._costs.moves_state(node)

    def _without_data_axis(self, placements: Placements) -> Placements:
        axis = self._stage.data_axis
        return placements if axis is None else replaced(placements, axis, REPLICATED)

    def _bytes(self, node: fx.Node) -> float:
        placements = self._without_data_axis(self._sharding.of_value((node, 0)))
        return type_of(node).nbytes * self._costs.share(placements)
