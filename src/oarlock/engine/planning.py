"""From a captured step to its plan: what the user has fixed, who searches, and what is cached."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch.distributed.tensor import DTensor

import oarlock
from oarlock.base.errors import ArgumentError, PlanError
from oarlock.cluster import probe
from oarlock.comm import world
from oarlock.comm.objects import everyones
from oarlock.engine import layouts
from oarlock.engine.state import ModelState
from oarlock.engine.update import traits_of
from oarlock.planner import reuse
from oarlock.planner.plan import Plan
from oarlock.planner.problem import Problem, can_be_stored
from oarlock.planner.search import HEADROOM, search, to_plan
from oarlock.planner.strategy import Strategy
from oarlock.program.capture import batch_key
from oarlock.program.program import Role, type_of
from oarlock.spmd.flow import Flow
from oarlock.spmd.placement import REPLICATED, Cut, Placements
from oarlock.spmd.sharding import Residence
from oarlock.tensor import dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh

_T = TypeVar("_T")


def memory_limit(strategy: Strategy, device: torch.device) -> int:
    own = strategy.memory_limit or probe.memory_of(device)
    return int(min(everyones(world.member_transport(None), own)))


def mesh_of(plan: Plan) -> ProcessMesh:
    return ProcessMesh(shape=plan.mesh, process_ids=plan.ranks)


class Planner:
    def __init__(self, state: ModelState, strategy: Strategy) -> None:
        self._state = state
        self._strategy = strategy
        self._limit = memory_limit(strategy, state.device)
        self._size = world.get_world_size()
        tensors = state.tensors().items()
        self._annotated = {k: dtensors.layout_of(x) for k, x in tensors if isinstance(x, DTensor)}
        self._given = (
            strategy.plan if isinstance(strategy.plan, Plan | None) else Plan.load(strategy.plan)
        )
        degree = strategy.sharding.degree
        if strategy.sharding.enable and degree and self._size % degree:
            raise ArgumentError(
                f"sharding.degree is {degree}, which does not divide {self._size} ranks."
            )

    def plan(self, flow: Flow, batch: Sequence[Layout | None], is_settled: bool) -> Plan:
        """Every rank calls it. Once the state `is_settled`, it stays where it is."""
        state, strategy, given = self._state, self._strategy, self._given
        if is_settled and state.mesh:
            meshes, settled = [state.mesh], state.residences
        elif given:
            settled = self._residences_in(given, flow)
            meshes = [mesh_of(given)]
        else:
            meshes, settled = self._meshes(flow, batch), {}
        problems = {
            mesh: replace(self._problem(flow, mesh, batch), settled=settled) for mesh in meshes
        }
        fingerprint = flow.program.fingerprint()
        fits = given and given.peak_bytes * HEADROOM <= self._limit
        if given and fits and self._holds(given, problems, fingerprint):
            return given
        has_pins = bool(self._annotated) or any("pin" in node.meta for node in flow.ops)
        solves = strategy.auto_mode == "full" or has_pins or bool(given)
        file = reuse.cache_file(
            [
                *(oarlock.__version__, fingerprint, self._limit, strategy.search_seconds),
                *(
                    state.device.type,
                    torch.get_num_threads(),
                    world.get_backend(),
                    probe.name_of(state.device),
                ),
                *(
                    (mesh, {**vars(each), "flow": None, "device": None})
                    for mesh, each in problems.items()
                ),
            ]
        )

        def cached() -> Plan | None:
            try:
                plan = Plan.load(file)
                self._residences_in(plan, flow)
            except PlanError:
                return None
            return plan if self._holds(plan, problems, fingerprint) else None

        def found() -> Plan:
            chosen = search(
                [*problems.values()], cluster, self._limit, solves, strategy.search_seconds
            )
            mesh = next(mesh for mesh, each in problems.items() if each is chosen.problem)
            plan = to_plan(chosen, mesh.process_ids, self._limit, fingerprint)
            if solves and strategy.use_cache:
                reuse.remember(plan, file)
            return plan

        if solves and strategy.use_cache and (plan := _on_first_rank(cached)):
            return plan
        cluster = probe.measure(state.device)
        return _on_first_rank(found)

    def _residences_in(self, plan: Plan, flow: Flow) -> dict[str, Residence]:
        parameters = (x for x in flow.inputs if x.meta["role"] is Role.PARAMETER)
        return reuse.residences_in(
            plan, {x.meta["key"]: type_of(x).shape for x in parameters}, self._size
        )

    def _holds(self, plan: Plan, problems: dict[ProcessMesh, Problem], fingerprint: str) -> bool:
        if (problem := problems.get(mesh_of(plan))) is None:
            return False
        settled = problem.settled or {key: each.residence for key, each in plan.parameters.items()}
        return reuse.holds(plan, replace(problem, settled=settled), fingerprint)

    def _meshes(self, flow: Flow, batch: Sequence[Layout | None]) -> list[ProcessMesh]:
        size, sharding = self._size, self._strategy.sharding
        pins = [*self._annotated.values(), *(x.meta["pin"] for x in flow.ops if "pin" in x.meta)]
        if named := list(dict.fromkeys(each.mesh for each in pins)):
            if named[1:] or named[0].size != size:
                raise ArgumentError(
                    f"to_static needs all annotations on one mesh of all {size} ranks, but they "
                    f"are on {', '.join(map(repr, named))}."
                )
            return named
        if sharding.enable and (degree := sharding.degree or size) < size:
            return [ProcessMesh(shape=[size // degree, degree], process_ids=range(size))]
        loaded_on = next((x.mesh for x in batch if x and x.mesh.size == size), None)
        if self._strategy.auto_mode == "semi" or sharding.enable:
            is_usable = loaded_on and (loaded_on.ndim == 1 or not sharding.enable)
            return [loaded_on if loaded_on and is_usable else ProcessMesh(range(size))]
        ranks = loaded_on.process_ids if loaded_on else range(size)
        shapes = [
            [size],
            *([size // inner, inner] for inner in range(2, size) if size % inner == 0),
        ]
        return [ProcessMesh(shape=shape, process_ids=ranks) for shape in shapes]

    def _problem(self, flow: Flow, mesh: ProcessMesh, batch: Sequence[Layout | None]) -> Problem:
        state, strategy, inputs = self._state, self._strategy, flow.program.inputs
        pins = {}
        for key, layout in (
            *self._annotated.items(),
            *((batch_key(i), x) for i, x in enumerate(batch)),
        ):
            if layout and layout.mesh == mesh:
                pins[inputs[key].name] = _storable(
                    layout, type_of(inputs[key]).shape, key in self._annotated and key
                )
        for node in flow.ops:
            if (layout := node.meta.get("pin")) and layout.mesh == mesh:
                pins[node.name] = layouts.from_layout(layout, type_of(node).shape)
        whole = (REPLICATED,) * mesh.ndim
        outsiders = (
            x
            for x in flow.inputs
            if x.meta["role"] is Role.PARAMETER and x.meta["key"] not in state.holders
        )
        merge = strategy.gradient_merge
        problem = Problem(
            flow,
            state.device,
            traits_of(state, merge.enable and merge.k_steps > 1),
            tuple(mesh.shape),
            pins,
        )
        problem = replace(problem, kept_whole=tuple(x.meta["key"] for x in outsiders))
        if not strategy.sharding.enable:
            return problem
        # ZeRO takes the last axis along which the user has cut no weight.
        weights = [pins.get(inputs[key].name, whole) for key in self._annotated]
        free = [a for a in range(mesh.ndim) if not any(isinstance(x[a], Cut) for x in weights)]
        return replace(problem, stage=strategy.sharding.stage, zero_axes=tuple(free[-1:]))


def _storable(layout: Layout, shape: Sequence[int], annotated_key: str | bool) -> Placements:
    """The layout as a plan has it, if a plan can; and otherwise whole."""
    placements = layouts.from_layout(layout, shape)
    pairs = zip(placements, layout.mesh.shape, layout.placements, strict=True)
    if all(
        n == 1 or (can_be_stored(x, shape, n) and (x is REPLICATED) == y.is_replicate())
        for x, n, y in pairs
    ):
        return placements
    if annotated_key:
        warnings.warn(
            f"{annotated_key} of shape {list(shape)} is replicated: as {list(layout.placements)} "
            "it would be partial, or leave a rank nothing, or be cut unevenly twice.",
            stacklevel=1,
        )
    return (REPLICATED,) * len(placements)


def _on_first_rank(function: Callable[[], _T]) -> _T:
    """Its result, or its error, on every rank."""
    transport, result, error = world.member_transport(None), None, None
    if transport.rank == 0:
        try:
            result = function()
        except Exception as caught:
            error = caught
    result, theirs = everyones(transport, (result, error))[0]
    if theirs is not None:
        raise error or theirs
    return cast(_T, result)
