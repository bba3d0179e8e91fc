"""From a captured step to its plan: what the user has fixed, who searches, and what is cached."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch import nn

import oarlock
from oarlock.base.errors import ArgumentError, PlanError
from oarlock.cluster import probe
from oarlock.comm import world
from oarlock.comm.error_barrier import ErrorBarrier
from oarlock.comm.pickles import all_gather_objects
from oarlock.graph.capture.step import batch_key
from oarlock.graph.program import (
    InputRole,
    NodeMeta,
    Outputs,
    Program,
    TensorType,
    meta_of,
    type_of,
)
from oarlock.graph.sizes import Sizes
from oarlock.planner import choosing, planned, staged
from oarlock.planner import whole_step as search
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.lowering.problem import Problem
from oarlock.planner.planned import Planned
from oarlock.planner.plans import Plan, sharding_of
from oarlock.planner.search import cache as reuse
from oarlock.planner.search import rank_order as ordering
from oarlock.planner.strategy import Strategy
from oarlock.planner.workload import Workload, recomputable_layers
from oarlock.runtime.annotations import Annotations, pinned_stage, storable
from oarlock.runtime.optimizer.traits import traits_of
from oarlock.runtime.pipeline_settings import (
    annotated_choices,
    has_asked_for_micro_batches,
    micro_batches_for,
    pins_in,
    plain_choices,
    zero_levels,
)
from oarlock.runtime.state.model_state import ModelState
from oarlock.runtime.step.task import StepTask
from oarlock.spmd.sharding import ParameterSharding
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh

_T = TypeVar("_T")
Batch = Sequence[Layout | None]


def memory_limit(strategy: Strategy, device: torch.device) -> int:
    own = strategy.memory_limit or probe.memory_of(device)
    return int(min(all_gather_objects(world.member_transport(None), own)))


def mesh_of(plan: Plan) -> ProcessMesh:
    return ProcessMesh(shape=plan.mesh, process_ids=plan.ranks)


def stages_of(plan: Plan) -> list[ProcessMesh]:
    mesh = mesh_of(plan)
    return [ProcessMesh(each) for each in mesh.mesh] if plan.pipeline else [mesh]


class Planner:
    def __init__(self, task: StepTask, state: ModelState) -> None:
        self._task, self._state, self._strategy = task, state, task.strategy
        self.limit, self._size = memory_limit(task.strategy, state.device), world.get_world_size()
        self.annotations = Annotations(state.tensors())
        self._kept_together = task.layers_kept_together()
        given, sharding = task.strategy.plan, task.strategy.sharding
        self._given = given if isinstance(given, Plan | None) else Plan.load(given)
        if sharding.enable and sharding.degree and self._size % sharding.degree:
            raise ArgumentError(
                f"sharding.degree is {sharding.degree}, which does not divide {self._size} ranks."
            )

    def follow_model(self) -> None:
        """After the script has rearranged it."""
        renamed, layouts = self._state.find_tensors(), self.annotations.layouts
        moved = {renamed.get(key, key): each for key, each in layouts.items()}
        self.annotations.layouts = {k: x for k, x in moved.items() if k in self._state.holders}
        self._kept_together = self._task.layers_kept_together()

    def workload(self, program: Program) -> Workload:
        state, strategy, shared = self._state, self._strategy, self._state.sharing_memory()
        parameters = (
            key for key, x in program.inputs.items() if meta_of(x).role is InputRole.PARAMETER
        )
        return Workload(
            program,
            state.device,
            traits_of(state, self._task.accumulates),
            self._kept_together,
            recomputable=() if strategy.recompute.enable else recomputable_layers(state.model),
            kept_whole=tuple(x for x in parameters if x not in state.holders or x in shared),
            fuses=strategy.fused_passes.enable and state.device.type != "cpu",
            pins=self.annotations.pins,
        )

    @property
    def solves(self) -> bool:
        """Whether a plan depends on more than the size of the state."""
        asked = self._strategy.auto_mode == "full" or self._strategy.memory_limit
        return bool(asked or self.annotations.layouts or self._given)

    @property
    def wants_pipeline(self) -> bool:
        meshes = {each.mesh for each in self.annotations.layouts.values()}
        return self._strategy.pipeline.enable or len(meshes) > 1

    def annotated_axes(self, plan: Plan) -> set[int]:
        """Those of its stages along which the user has sharded a weight."""
        mesh = stages_of(plan)[0]
        return set(range(mesh.ndim)) - set(self.annotations.uncut_axes(mesh))

    def plan_for_weights(self) -> Planned:
        """Every rank calls it. Activations are unknown, so they are left half of the memory."""
        workload, given = self.workload(_of_weights_alone(self._state)), self._given
        if given:
            self._parameter_shardings_in(given, workload)
            problem = replace(
                workload.problem(workload.use_def, given.stage_mesh),
                settled=given.parameter_shardings,
            )
            sharding = replace(sharding_of(given), axes=problem.replicated())
            return Planned(workload, given, workload.use_def, sharding, lambda _: given.peak_bytes)
        meshes = (
            [] if self.wants_pipeline else self.annotations.meshes(workload.program, self._size)
        )
        measured = probe.measure(self._state.device)
        ranks = meshes[0].process_ids if meshes else ordering.by_nearness(measured.cluster)
        mesh = ProcessMesh(
            shape=meshes[0].shape if meshes else self._shapes(None)[0], process_ids=ranks
        )
        problem = self._problem(workload, mesh, (), None)
        problem = replace(problem, pins={}) if self.wants_pipeline else problem
        hardware = Hardware(measured.cluster, tuple(ranks), measured.overlaps)

        def find() -> Plan:
            chosen = search.search([problem], hardware, self.limit // 2, solves=False, seconds=0)
            return choosing.checked(search.to_plan(chosen, ranks, self.limit), has_searched=True)

        return Planned.of(workload, _on_first_rank(find))

    def carried_over(
        self, basis: Planned, workload: Workload, batch: Batch, sizes: Sizes
    ) -> Planned:
        """Every rank calls it. It is the same plan for another capture, and may not fit."""
        plan = basis.plan
        if plan.pipeline:
            count_for = functools.partial(micro_batches_for, self._strategy, plan)
            count = self._micro_batches(workload, plan)
            return planned.for_micro_batches(basis, workload, sizes, count_for, count)
        measured = probe.measure(self._state.device)
        hardware = Hardware(measured.cluster, tuple(plan.ranks), measured.overlaps)
        problem = self._problem(workload, mesh_of(plan), batch, plan)
        return planned.for_whole_step(basis, workload, problem, hardware)

    def plan(
        self, workload: Workload, batch: Batch, settled_by: Plan | None, runs_eagerly: bool
    ) -> Plan:
        """Every rank calls it. Once a plan has settled the state, that stays where it is."""
        strategy, given, earlier = self._strategy, self._given, settled_by or self._given
        if given and not settled_by:
            self._check_given(given, workload)
        if (
            given
            and replace(given, memory_limit=self.limit).fits
            and self._holds(given, workload, batch, earlier)
        ):
            return given
        meshes = (
            stages_of(earlier) if earlier else self.annotations.meshes(workload.program, self._size)
        )
        reshards = any(meta_of(each).annotation for each in workload.use_def.ops)
        has_pins = bool(self.annotations.layouts) or reshards
        solves = strategy.auto_mode == "full" or has_pins or bool(given)
        find = functools.partial(self._find, workload, batch, earlier, meshes, solves, runs_eagerly)
        if not (solves and strategy.use_cache):
            return _on_first_rank(functools.partial(find, probe.measure(self._state.device)))
        file = reuse.cache_file([*self._circumstances(workload, batch, earlier), runs_eagerly])

        def cached() -> Plan | None:
            try:
                plan = Plan.load(file)
                self._parameter_shardings_in(plan, workload)
            except PlanError:
                return None
            return plan if self._holds(plan, workload, batch, earlier) else None

        def found() -> Plan:
            reuse.remember(plan := find(cluster), file)
            return plan

        if plan := _on_first_rank(cached):
            return plan
        cluster = probe.measure(self._state.device)
        return _on_first_rank(found)

    def _find(
        self,
        workload: Workload,
        batch: Batch,
        earlier: Plan | None,
        meshes: list[ProcessMesh],
        solves: bool,
        runs_eagerly: bool,
        measured: probe.Measurement,
    ) -> Plan:
        """`meshes` are the stages that `earlier` or the annotations have fixed, if any."""
        strategy, limit, seconds = self._strategy, self.limit, self._strategy.search_seconds
        is_staged = (
            bool(earlier.pipeline) if earlier else strategy.pipeline.enable or bool(meshes[1:])
        )
        loaded_on = None if is_staged or meshes else self._mesh_of_batch(batch)
        fixed = [rank for mesh in meshes or filter(None, [loaded_on]) for rank in mesh.process_ids]
        ranks = fixed or ordering.by_nearness(measured.cluster)
        hardware = Hardware(measured.cluster, tuple(ranks), measured.overlaps)
        searches = strategy.auto_mode == "full" and not meshes
        plan, may_gain = None, True
        if not is_staged:
            problems = [
                self._problem(workload, ProcessMesh(shape=shape, process_ids=ranks), batch, earlier)
                for shape in ([meshes[0].shape] if meshes else self._shapes(loaded_on))
            ]
            plan, may_gain = choosing.whole_step(
                problems, hardware, limit, solves, seconds, not fixed
            )
        may_stage = is_staged or not (strategy.sharding.enable or runs_eagerly)
        if searches and may_gain and may_stage:
            pins = pins_in(strategy, self._size)
            plan = choosing.surveyed(workload, hardware, pins, limit, seconds, plan)
        plan = plan or self._pipeline(workload, hardware, earlier, meshes)
        return choosing.checked(replace(plan, dtype=workload.dtype), solves)

    def _pipeline(
        self,
        workload: Workload,
        hardware: Hardware,
        earlier: Plan | None,
        meshes: list[ProcessMesh],
    ) -> Plan:
        """One whose shape is known."""
        strategy, layouts = self._strategy, self.annotations.layouts
        complete = functools.partial(
            staged.completed, workload, hardware, limit=self.limit, pinned_to=pinned_stage(meshes)
        )
        if earlier:
            count = self._micro_batches(workload, earlier)
            choices = staged.choices_of(earlier, count)
            while not (plan := complete(choices, earlier=earlier)).fits and count < workload.rows:
                if not workload.splits_exactly(count := min(2 * count, workload.rows)):
                    break
                choices = staged.choices_of(earlier, count)
            return plan
        if not meshes:
            choices = plain_choices(strategy, workload, self._size)
            return complete(choices, zero_levels=zero_levels(strategy, choices))
        choices = annotated_choices(
            strategy, workload, meshes, self.annotations.uncut_axes(meshes[0])
        )
        owners = {key: meshes.index(each.mesh) for key, each in layouts.items()}
        return complete(choices, zero_levels=zero_levels(strategy, choices), owners=owners)

    def _micro_batches(self, workload: Workload, earlier: Plan) -> int:
        count = micro_batches_for(self._strategy, earlier, workload.rows)
        is_asked = has_asked_for_micro_batches(self._strategy)
        return count if is_asked or workload.splits_exactly(count) else 1

    def _problem(
        self, workload: Workload, mesh: ProcessMesh, batch: Batch, earlier: Plan | None
    ) -> Problem:
        """For the whole step at once."""
        problem, sharding = workload.problem(workload.use_def, mesh.shape), self._strategy.sharding
        pins = dict(problem.pins)
        for index, layout in enumerate(batch):
            if layout and layout.mesh == mesh:
                node = workload.program.inputs[batch_key(index)]
                pins[node.name] = storable(layout, type_of(node).shape)
        problem = replace(
            problem, pins=pins, settled=earlier.parameter_shardings if earlier else {}
        )
        if not sharding.enable:
            return problem
        return replace(
            problem, stage=sharding.stage, zero_axes=tuple(self.annotations.uncut_axes(mesh)[-1:])
        )

    def _mesh_of_batch(self, batch: Batch) -> ProcessMesh | None:
        return next((x.mesh for x in batch if x and x.mesh.size == self._size), None)

    def _shapes(self, loaded_on: ProcessMesh | None) -> list[list[int]]:
        size, sharding = self._size, self._strategy.sharding
        if sharding.enable:
            degree = sharding.degree or size
            return [[size // degree, degree] if degree < size else [size]]
        if self._strategy.auto_mode == "semi":
            return [loaded_on.shape if loaded_on else [size]]
        return [[size], *([size // inner, inner] for inner in range(2, size) if size % inner == 0)]

    def _holds(self, plan: Plan, workload: Workload, batch: Batch, earlier: Plan | None) -> bool:
        if earlier and (plan.mesh, plan.ranks) != (earlier.mesh, earlier.ranks):
            return False
        if (pipeline := plan.pipeline) is None:
            return reuse.holds(plan, self._problem(workload, mesh_of(plan), batch, earlier or plan))
        if not plan.operators or pipeline.rows != -(-workload.rows // pipeline.micro_batches):
            return False
        problem = workload.problem(workload.flow_under(plan), plan.stage_mesh)
        return reuse.holds(plan, replace(problem, settled=(earlier or plan).parameter_shardings))

    def _parameter_shardings_in(
        self, plan: Plan, workload: Workload
    ) -> dict[str, ParameterSharding]:
        parameters = (x for x in workload.use_def.inputs if meta_of(x).role is InputRole.PARAMETER)
        shapes = {meta_of(each).key: type_of(each).shape for each in parameters}
        return reuse.parameter_shardings_in(plan, shapes, self._size)

    def _check_given(self, plan: Plan, workload: Workload) -> None:
        self._parameter_shardings_in(plan, workload)
        if plan.dtype and workload.dtype and plan.dtype != workload.dtype:
            warnings.warn(
                f"The plan was made for {plan.dtype}, but this step computes in {workload.dtype}. "
                "A plan never changes that: Strategy.amp does.",
                stacklevel=1,
            )

    def _circumstances(
        self, workload: Workload, batch: Batch, earlier: Plan | None
    ) -> list[object]:
        """All that a searched plan depends on."""
        device = self._state.device
        settings = self._strategy.model_dump(exclude={"plan", "seed", "return_numpy", "clip_norm"})
        return [
            *(oarlock.__version__, workload.program.fingerprint(), self.limit, settings),
            *(device.type, torch.get_num_threads(), world.get_backend(), probe.name_of(device)),
            *(probe.hosts(), workload.optimizer, workload.kept_whole),
            *(self.annotations.layouts, batch),
            earlier and (earlier.mesh, earlier.ranks, earlier.parameters, earlier.pipeline),
        ]


def _of_weights_alone(state: ModelState) -> Program:
    """What is known of a step that cannot be captured: its state, and that gradients come."""
    program, tensors = Program(), state.tensors()
    trained, gradients = state.trained(tensors), {}
    for key, each in tensors.items():
        role = (
            InputRole.PARAMETER
            if isinstance(each, nn.Parameter) or key in trained
            else InputRole.BUFFER
        )
        program.add_input(key, role, TensorType.of(each))
    for key in trained:
        type = TensorType.of(tensors[key])
        blank = {
            "size": [*type.shape],
            "fill_value": 0,
            "dtype": type.dtype,
            "device": state.device,
        }
        gradients[key] = program.add(
            torch.ops.aten.full.default, blank, type, NodeMeta(backward=True)
        )
    program.finish(Outputs([], gradients, {}))
    return program


def _on_first_rank(function: Callable[[], _T]) -> _T:
    """Its result, or its error, on every rank."""
    barrier = ErrorBarrier(job := world.member_transport(None))
    with barrier.guarding():
        result = function() if job.rank == 0 else None
        barrier.check()
    return cast(_T, all_gather_objects(job, result)[0])
