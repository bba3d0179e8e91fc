"""Captures, plans and partitions each kind of call, once."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CaptureError, CollectiveMismatchError, UsageError
from oarlock.base.garbage import without_garbage_collection
from oarlock.base.words import name_ranks
from oarlock.comm import world
from oarlock.comm.pickles import everyones
from oarlock.engine import layouts
from oarlock.engine.annotations import pinned_stage
from oarlock.engine.call import Call, Mode
from oarlock.engine.initialize import DeferredValues
from oarlock.engine.messages import address
from oarlock.engine.pipeline import Pipeline
from oarlock.engine.planning import Planner, mesh_of, stages_of
from oarlock.engine.state import ModelState
from oarlock.engine.task import Task
from oarlock.planner.plans import Plan, sharding_of
from oarlock.planner.staged import chunks_of, owners_in
from oarlock.program import _torch, products, recompute
from oarlock.program.attributes import modules_in
from oarlock.program.capture import Captured, batch_key, capture
from oarlock.program.program import Program, TensorType
from oarlock.program.recorder import Recorder
from oarlock.program.source import to_function
from oarlock.spmd.conversions import line_key
from oarlock.spmd.partition import partition
from oarlock.spmd.passes import optimize
from oarlock.spmd.placement import Placements
from oarlock.spmd.stages import stage_of_program
from oarlock.tensor import dtensors
from oarlock.tensor.api import annotations_go_to
from oarlock.tensor.mesh import ProcessMesh

_MOST_PROGRAMS = 64


@dataclass
class Executable:
    captured: Captured
    plan: Plan
    #: That of this rank's stage.
    mesh: ProcessMesh
    local: Program
    function: Callable[..., Any]
    pipeline: Pipeline | None
    #: Where each tensor of the batch is expected.
    batch: Sequence[Placements]
    lines: Mapping[str, object]
    snapshot: Snapshot
    is_random: bool
    has_run: bool = False


class Compiler:
    def __init__(self, task: Task, state: ModelState, deferred: DeferredValues) -> None:
        self.latest: dict[Mode, Executable] = {}
        self._task, self._state, self._deferred = task, state, deferred
        self._layers = modules_in(task.modules)
        #: `shard_tensor` gives its parameters a hook of its own.
        self._own_hooks = {
            k: _torch.count_hooks(x) for k, x in state.tensors().items() if isinstance(x, DTensor)
        }
        self._planner = Planner(task, state)
        self._recomputed = task.recomputed_layers()
        self._cache: OrderedDict[Hashable, Executable] = OrderedDict()
        self._settled_by: Plan | None = None

    def executable(self, call: Call) -> Executable:
        tensors = self._state.tensors()
        trained = self._state.trained(tensors)
        batch = tuple(
            (x.shape, x.dtype, dtensors.layout_of(x) if isinstance(x, DTensor) else None)
            for x in call.tensors
        )
        key = call.structure, batch, trained, tuple([each.training for each in self._layers])
        if key not in self._cache:
            del tensors  # or the whole weights would outlive their sharding
            executable = self._compile(
                call, trained if call.mode == "train" else (), [x for *_, x in batch]
            )
            self._cache[key] = executable
            if len(self._cache) > _MOST_PROGRAMS:
                self._cache.popitem(last=False)
        self._cache.move_to_end(key)
        executable = self.latest[call.mode] = self._cache[key]
        return executable

    def forget_latest(self) -> None:
        """Because the model has changed since it was captured."""
        self._cache.popitem()
        self._layers, state = modules_in(self._task.modules), self._state
        assert state.mesh is not None
        with self._deferred.moving():
            state.settle(state.mesh, state.residences, state.homes)  # what was assigned is whole

    @without_garbage_collection()
    def _compile(self, call: Call, trained: Sequence[str], batch: Sequence[Any]) -> Executable:
        state, task = self._state, self._task
        task.check(call)
        captured = _agreed(functools.partial(self._capture, call, trained))
        workload = self._planner.workload(captured.program)
        plan = self._planner.plan(workload, batch, self._settled_by)
        flow, sharding, stages = workload.flow_under(plan), sharding_of(plan), stages_of(plan)
        mesh = next(each for each in stages if world.get_rank() in each)
        inputs, owners = flow.program.inputs, owners_in(plan, workload)
        residences = {key: sharding.residence(inputs[key]) for key in state.tensors()}
        homes = {key: stages[stage] for key, stage in owners.items() if stages[1:]}
        if (mesh, residences, homes) != (state.mesh, state.residences, state.homes):
            with self._deferred.moving():
                state.settle(mesh, residences, homes)
            self._cache.clear()
        # Only training shows what the state costs, so its plan has the last word.
        if self._settled_by is None and (call.mode == "train" or state.optimizer is None):
            self._settled_by = plan
        placements = [sharding.of_value((inputs[batch_key(i)], 0)) for i in range(len(batch))]
        if plan.pipeline:
            chunks = chunks_of(workload, plan, pinned_stage(stages))
            flow, sharding = stage_of_program(flow, sharding, chunks, owners, stages.index(mesh))
        local = partition(flow, sharding, layouts.seat_in(mesh), task.device)
        keeps_buffers = plan.keeps_buffers and not task.accumulates
        optimize(local, plan.overlaps, keeps_buffers, task.strategy.fused_passes.enable)
        lines = [world.member_transport(mesh.get_group(name)) for name in mesh.dim_names]
        pipeline, counterparts = None, []
        if plan.pipeline:
            across = world.member_transport(mesh_of(plan).get_group("d0"))
            pipeline = Pipeline(plan, local, chunks, across, workload.trains, task.device)
            counterparts = across.ranks
        address(local, flow, sharding, [x.ranks for x in lines], counterparts, plan)
        return Executable(
            captured,
            plan,
            mesh,
            local,
            to_function(local, products.faster_on(task.device)),
            pipeline,
            placements,
            {line_key(axis): line for axis, line in enumerate(lines)},
            Snapshot(task.modules, state.tensors()),
            is_random=any("draw" in node.meta for node in workload.flow.ops),
        )

    def _capture(self, call: Call, trained: Sequence[str]) -> Captured:
        def step(tensors: list[Tensor], recorder: Recorder) -> tuple[Tensor | None, Any]:
            with annotations_go_to(recorder.pinned):
                return self._task.run(call, tensors)

        tensors = self._state.tensors()
        _refuse_replaced(tensors.values(), "The optimizer")
        for key in trained:
            if _torch.count_hooks(tensors[key]) > self._own_hooks.get(key, 0):
                raise CaptureError(
                    f"{key} has a gradient hook, which a captured step cannot call. {WAY_OUT}"
                )
        batch = [TensorType.of(each) for each in call.tensors]
        captured = capture(step, self._task.modules, tensors, trained, batch, self._task.device)
        _refuse_replaced(captured.constants.values(), "The loss or the model")
        if self._recomputed:
            is_selective = self._task.strategy.recompute.granularity == "selective"
            recompute.recompute(captured.program, self._recomputed, is_selective)
        recompute.rederive_weights(captured.program)
        return captured


def _refuse_replaced(tensors: Iterable[Tensor], holder: str) -> None:
    if any(hasattr(each, "_is_retired") for each in tensors):
        raise UsageError(
            f"{holder} has kept a parameter that has since been sharded, and is now empty. Ask the "
            "model for its parameters anew."
        )


def _agreed(captured_here: Callable[[], Captured]) -> Captured:
    """All ranks must have captured the same, or all raise."""
    transport = world.member_transport(None)
    try:
        captured = captured_here()
    except Exception as error:
        everyones(transport, error)
        raise
    outcomes = everyones(transport, captured.program.fingerprint())
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            raise CaptureError(f"On rank {rank}: {outcome}")
    if odd := [rank for rank, outcome in enumerate(outcomes) if outcome != outcomes[0]]:
        raise CollectiveMismatchError(
            f"The step on {name_ranks(odd)} differs from rank 0's. Every rank must have the same "
            "model, loss and settings, and the same global batch."
        )
    return captured
