"""Captures, plans and partitions each kind of call, once."""

import contextlib
import functools
import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CaptureError, CollectiveMismatchError, UsageError, name_ranks
from oarlock.comm import world
from oarlock.comm.objects import everyones
from oarlock.engine import layouts
from oarlock.engine.call import Call, Mode, Task
from oarlock.engine.initialize import DeferredValues
from oarlock.engine.planning import Planner, mesh_of
from oarlock.engine.state import ModelState
from oarlock.planner.plan import Plan, sharding_of
from oarlock.program import _torch, recompute
from oarlock.program.attributes import Snapshot, modules_in
from oarlock.program.capture import WAY_OUT, Captured, batch_key, capture
from oarlock.program.program import Program, TensorType
from oarlock.program.recorder import Recorder
from oarlock.program.source import to_function
from oarlock.spmd.conversions import line_key
from oarlock.spmd.flow import Flow
from oarlock.spmd.partition import partition
from oarlock.spmd.passes import optimize
from oarlock.spmd.placement import Placements
from oarlock.tensor import dtensors
from oarlock.tensor.api import annotations_go_to

_MOST_PROGRAMS = 64


@dataclass
class Executable:
    captured: Captured
    plan: Plan
    local: Program
    function: Callable[..., Any]
    #: Where each tensor of the batch is expected.
    batch: Sequence[Placements]
    lines: Mapping[str, object]
    snapshot: Snapshot
    has_run: bool = False


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A graph is many objects that all stay, and each collection would go over all of PyTorch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Compiler:
    def __init__(self, task: Task, state: ModelState, deferred: DeferredValues) -> None:
        self.latest: dict[Mode, Executable] = {}
        self._task, self._state, self._deferred = task, state, deferred
        self._layers = modules_in(task.modules)
        #: `shard_tensor` gives its parameters a hook of its own.
        self._own_hooks = {
            k: _torch.count_hooks(x) for k, x in state.tensors().items() if isinstance(x, DTensor)
        }
        self._planner = Planner(state, task.strategy)
        self._recomputed = task.recomputed_layers()
        self._cache: OrderedDict[Hashable, Executable] = OrderedDict()
        self._is_settled = False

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
            state.settle(state.mesh, state.residences)  # a tensor that was assigned is still whole

    @_without_garbage_collection()
    def _compile(self, call: Call, trained: Sequence[str], batch: Sequence[Any]) -> Executable:
        state, task = self._state, self._task
        task.check(call)
        captured = _agreed(functools.partial(self._capture, call, trained))
        flow = Flow(captured.program)
        plan = self._planner.plan(flow, batch, self._is_settled)
        mesh, sharding, inputs = mesh_of(plan), sharding_of(plan), captured.program.inputs
        residences = {key: sharding.residence(inputs[key]) for key in state.tensors()}
        if (mesh, residences) != (state.mesh, state.residences):
            with self._deferred.moving():
                state.settle(mesh, residences)
            self._cache.clear()
        # Only training shows what the state costs, so its plan has the last word.
        self._is_settled |= call.mode == "train" or state.optimizer is None
        lines = [world.member_transport(mesh.get_group(name)) for name in mesh.dim_names]
        local = partition(flow, sharding, layouts.seat_in(mesh), task.device)
        optimize(
            local,
            plan.overlaps,
            plan.keeps_buffers and not task.accumulates,
            task.strategy.fused_passes.enable,
        )
        placements = [sharding.of_value((inputs[batch_key(i)], 0)) for i in range(len(batch))]
        by_key = {line_key(axis): line for axis, line in enumerate(lines)}
        snapshot = Snapshot(task.modules, state.tensors())
        return Executable(captured, plan, local, to_function(local), placements, by_key, snapshot)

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
            recompute.recompute(captured.program, self._recomputed)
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
