"""This is the one enumerator of parallel configs. A new kind of parallelism is added here.

A config is built up in three steps, so that the search can stop after any of them: its mesh, then
its number of micro-batches, then the rest. Each step lists the simplest configs first.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from oarlock.base.errors import ArgumentError, PlanError
from oarlock.planner.config import AxisKind, ParallelConfig, Recompute, micro_batches_in
from oarlock.planner.plans import config_of
from oarlock.planner.search.request import PlanRequest
from oarlock.spmd.pipeline.schedules import DEFAULT_SCHEDULE, SEARCHED_SCHEDULES, ScheduleName

DATA, TENSOR, AUTO = AxisKind.DATA, AxisKind.TENSOR, AxisKind.AUTO

_WIDEST_TENSOR_AXIS, _MOST_VIRTUAL_STAGES = 16, 8
#: With so many micro-batches for each stage, the pipeline's bubble is under a fifth of the step.
_MICRO_BATCHES_A_STAGE = 4


class ConfigSpace:
    """It lists the configs that a request allows. None of them changes the step's results."""

    def __init__(self, request: PlanRequest) -> None:
        self._request, self._workload = request, request.workload
        self._constraints, self._annotated = request.constraints, request.annotated
        self._schedule = request.constraints.schedule or DEFAULT_SCHEDULE

    def meshes(self) -> list[ParallelConfig]:
        """List a config with one micro-batch for each mesh, and each use of its axes."""
        request, constraints, previous = self._request, self._constraints, self._request.previous
        if previous:
            return [config_of(previous)] if previous.pipeline else self._without_pipeline()
        if not (constraints.pipeline or (self._annotated and self._annotated.stages > 1)):
            may_have_one = request.searches_mesh and constraints.pipeline is None
            return self._without_pipeline() + (self._grid() if may_have_one else [])
        return self._grid() if request.searches_mesh else [self._default_pipeline()]

    def micro_batchings(self, config: ParallelConfig) -> Iterator[ParallelConfig]:
        """Yield the config with each number of micro-batches that it may have."""
        for count in self._micro_batch_counts(config) if config.schedule else [1]:
            yield replace(config, micro_batches=count)

    def recompute_modes(self) -> Sequence[Recompute]:
        """List the modes that a search of the grid may try."""
        if self._constraints.recompute:
            return [self._constraints.recompute]
        can_recompute = self._workload.trains and self._workload.recomputable
        return get_args(Recompute) if can_recompute else ["none"]

    def variants(self, config: ParallelConfig) -> Iterator[ParallelConfig]:
        """Yield the config with each schedule, number of virtual stages and ZeRO stage."""
        if self._request.previous:
            yield config
            return
        choices = self._schedules(config), self._virtual_stages(config), self._zeros(config)
        for schedule, virtual, zero in itertools.product(*choices):
            yield replace(config, schedule=schedule, virtual_stages=virtual, zero=zero)

    def _without_pipeline(self) -> list[ParallelConfig]:
        """List plain data parallelism, and then the meshes that are left to the solver."""
        request, size, annotated = self._request, self._request.ranks, self._annotated
        zero, degree = self._constraints.zero or 0, self._constraints.dp or size
        if request.previous:
            meshes, zero = [config_of(request.previous).mesh], config_of(request.previous).zero
        elif annotated:
            meshes = [annotated.shape]
        elif zero:
            meshes = [(size // degree, degree) if degree < size else (size,)]
        elif request.searches_mesh:
            meshes = [(size,), *((size // inner, inner) for inner in _divisors(size)[1:-1])]
        else:
            meshes = [next(iter(request.arriving), (size,))]

        def config(mesh: tuple[int, ...], kind: AxisKind) -> ParallelConfig:
            axes = annotated.unsharded_axes if annotated and zero else range(len(mesh))
            return ParallelConfig(mesh, (kind,) * len(mesh), max(axes, default=None), zero)

        solved = meshes if request.solves and size > 1 else []
        return [config(meshes[0], DATA), *(config(each, AUTO) for each in solved)]

    def _default_pipeline(self) -> ParallelConfig:
        """Without annotations, each stage is data parallel, and by default it is one rank."""
        constraints, size, annotated = self._constraints, self._request.ranks, self._annotated
        stages = constraints.pp or size // (constraints.dp or 1)
        mesh, data_axis = (size // stages,), 0
        if annotated:
            if constraints.pp not in (None, annotated.stages):
                raise ArgumentError(
                    f"pipeline.pp_degree is {constraints.pp}, but the annotations are on "
                    f"{annotated.stages} mesh(es). Put each stage's layers on a mesh of their own."
                )
            stages, mesh = annotated.stages, annotated.shape  # type: ignore[assignment]
            data_axis = max(annotated.unsharded_axes, key=mesh.__getitem__, default=None)  # type: ignore[assignment]
        kinds = tuple(DATA if axis == data_axis else AUTO for axis in range(len(mesh)))
        config = ParallelConfig(mesh, kinds, data_axis, stages=stages, schedule=self._schedule)
        if constraints.dp not in (None, config.dp):
            raise ArgumentError(
                f"sharding.degree is {constraints.dp}, but each stage has {config.dp} replica(s)."
            )
        return config

    def _grid(self) -> list[ParallelConfig]:
        """List every way to divide the ranks into stages, replicas and a tensor axis."""
        size, given, workload = self._request.ranks, self._constraints, self._workload
        grid = [
            ParallelConfig((dp, tp), (DATA, TENSOR), 0, stages=pp, schedule=self._schedule)
            for tp in _divisors(size)
            for pp in _divisors(size // tp)
            if given.dp in (None, dp := size // (pp * tp))
            if given.pp in (None, pp) and given.tp in (None, tp)
            if pp >= given.least_stages and (pp == 1 or workload.optimizer.is_elementwise)
        ]
        if not grid:
            degrees = {"dp": given.dp, "tp": given.tp, "pp": given.pp}
            named = ", ".join(f"{name} {each}" for name, each in degrees.items() if each)
            raise PlanError(
                f"dp x tp x pp must make {size} ranks, and with {named} it cannot. To use only "
                "part of a cluster, give all three."
            )
        layers = len(workload.all_layers(workload.layers_for(size)))
        if not (grid := [x for x in grid if x.stages * (given.virtual_stages or 1) <= layers]):
            raise PlanError(f"The model has {layers} layer(s): too few for so many stages.")
        samples = max(workload.batch_size, 1)
        usual = [each for each in grid if each.tp <= _WIDEST_TENSOR_AXIS and each.dp <= samples]
        return usual or [min(grid, key=lambda each: (each.dp > samples, each.tp))]

    def _micro_batch_counts(self, config: ParallelConfig) -> Iterator[int]:
        request, samples = self._request, self._workload.batch_size
        is_exact = self._workload.splits_exactly

        def are_alike(count: int) -> bool:
            """Tell whether the first micro-batch, by which a plan is judged, is sharded like all.

            They share one program, which shards none of them if the last is too small for that.
            """
            return not samples // count < config.dp <= -(-samples // count)

        if request.previous:  # twice as many each time, until the step fits
            count = request.micro_batches_after(request.previous, samples)
            count = count if request.allows(count, config.dp) else 1
            while count < samples and is_exact(more := min(2 * count, samples)):
                if are_alike(count):
                    yield count
                count = more
            yield count
        elif asked := self._constraints.micro_batches_for(samples, config.dp):
            yield asked
        elif not request.searches_mesh:
            size = max(samples // (_MICRO_BATCHES_A_STAGE * config.stages), config.dp)
            count = min(micro_batches_in(samples, size), max(samples // config.dp, 1))
            yield count if is_exact(count) else 1
        elif samples > 1 and is_exact(samples):
            sizes = (config.dp * 2**power for power in range(samples.bit_length() + 1))
            yield from filter(are_alike, sorted({micro_batches_in(samples, x) for x in sizes}))
        else:
            yield 1

    def _schedules(self, config: ParallelConfig) -> Sequence[ScheduleName | None]:
        is_open = self._request.searches_mesh and not self._constraints.schedule
        has_bubble = config.stages > 1 and config.micro_batches > 1 and self._workload.trains
        return SEARCHED_SCHEDULES if is_open and has_bubble else [config.schedule]

    def _virtual_stages(self, config: ParallelConfig) -> Sequence[int]:
        asked = self._constraints.virtual_stages
        if config.stages == 1:
            return [1]
        if asked or not self._request.searches_mesh or config.micro_batches < config.stages:
            return [asked or 1]
        most = len(self._workload.all_layers(self._workload.layers)) // config.stages
        return range(1, max(min(most, _MOST_VIRTUAL_STAGES), 1) + 1)

    def _zeros(self, config: ParallelConfig) -> Sequence[int]:
        if self._constraints.zero is not None:
            return [self._constraints.zero]
        if config.dp == 1 or config.kinds[config.data_axis or 0] is AUTO:
            return [0]
        if not self._workload.trains:
            return [0, 3]
        # Stages 1 and 2 differ only in whether each of several micro-batches is reduced.
        return [0, 1, 2, 3] if config.micro_batches > 1 else [0, 2, 3]


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
