"""Runs each kind of call as a captured, planned and partitioned program."""

import contextlib
import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CaptureError, CollectiveMismatchError, UsageError, name_ranks
from oarlock.comm import world
from oarlock.comm.objects import everyones
from oarlock.comm.reduce_op import ReduceOp
from oarlock.engine import layouts
from oarlock.engine.call import Call, Mode, Task
from oarlock.engine.initialize import initialize
from oarlock.engine.planning import Planner, mesh_of
from oarlock.engine.runner import BatchCheck, Runner, holding_copies
from oarlock.engine.state import ModelState, copy_with
from oarlock.engine.update import Update
from oarlock.engine.verify import WITHOUT_RANDOMNESS, WithoutRandomness
from oarlock.parallel._torch import version_of
from oarlock.planner.plan import Plan, sharding_of
from oarlock.program import _torch, recompute
from oarlock.program.attributes import Snapshot, modules_in
from oarlock.program.capture import LOSS_WEIGHT, WAY_OUT, Captured, batch_key, capture
from oarlock.program.program import Program, TensorType, type_of
from oarlock.program.recorder import Recorder
from oarlock.program.source import to_function
from oarlock.spmd.conversions import line_key
from oarlock.spmd.flow import Flow
from oarlock.spmd.partition import SEED, partition
from oarlock.spmd.passes import kept_buffers, optimize
from oarlock.spmd.placement import Placements
from oarlock.tensor import dtensors
from oarlock.tensor._torch import local_of
from oarlock.tensor.api import annotations_go_to, whole_value
from oarlock.tensor.mesh import ProcessMesh

_MOST_PROGRAMS = 64
_RECAPTURES_BEFORE_WARNING = 3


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


class GraphRunner(Runner):
    def __init__(self, task: Task, state: ModelState) -> None:
        #: By mode, the latest.
        self.executables: dict[Mode, Executable] = {}
        self._task, self._state = task, state
        self._layers = modules_in(task.modules)
        #: `shard_tensor` gives its parameters a hook of its own.
        self._own_hooks = {
            k: _torch.count_hooks(x) for k, x in state.tensors().items() if isinstance(x, DTensor)
        }
        #: How many calls in a row have found the model changed.
        self._recaptures = 0
        self._planner = Planner(state, task.strategy)
        self._check = BatchCheck()
        self._cache: OrderedDict[Hashable, Executable] = OrderedDict()
        self._is_settled = False
        self._gradients: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self._buffers_for: Executable | None = None
        self._update: Update | None = None
        self._recomputed = task.recomputed_layers()
        #: The tensors that were built on the meta device, and their versions when they got memory.
        self._unset: dict[str, int | None] = {
            k: None for k, x in state.tensors().items() if x.is_meta
        }
        self._seed = self._check.agree([], needs_seed=bool(self._unset), is_first=True).seed

    def prepare(self, call: Call) -> None:
        self._executable(call)

    def run(self, call: Call, loss_weight: float) -> Any:
        executable, seed = self._agreed_executable(call)
        results, gradients, updates = self._execute(
            executable, executable.function, call, loss_weight, seed
        )
        if updates:
            tensors = self._state.tensors() | executable.captured.constants
            torch._foreach_copy_([local_of(tensors[key]) for key in updates], [*updates.values()])
        for key in gradients.keys() & self._gradients.keys():
            self._gradients[key].add_(gradients.pop(key))
        # They will be written to, and that of a plain sum is one number, expanded.
        self._gradients |= {key: each.contiguous() for key, each in gradients.items()}
        return executable.captured.structure(results)

    def gradient_norm(self) -> Tensor:
        state, total = self._state, torch.zeros((), dtype=torch.float64, device=self._state.device)
        if self._gradients and state.mesh:
            seat = layouts.seat_in(state.mesh)
            copies = total.new_tensor(
                [seat.copies(state.residences[k].updated) for k in self._gradients]
            )
            wide = [
                x.to(torch.promote_types(x.dtype, torch.float32)) for x in self._gradients.values()
            ]
            total = (torch.stack(torch._foreach_norm(wide)).double().square() / copies).sum()
        world.member_transport(None).all_reduce(total, ReduceOp.SUM, sync=True)
        return total.sqrt().float()

    def update(self, factor: Tensor | float) -> None:
        state = self._state
        assert state.optimizer and state.mesh and self.plan  # noqa: PT018
        if self._gradients and (isinstance(factor, Tensor) or factor != 1):
            torch._foreach_mul_([*self._gradients.values()], factor)
        if self._update is None or not self._update.is_current(state):
            self._update = None  # its views of the old state go first
            self._update = Update(state, state.optimizer, state.mesh, self.plan.bucket_bytes)
        gradients, self._gradients = self._gradients, {}
        self._update.step(gradients)

    def drop_gradients(self) -> None:
        self._gradients = {}

    def rehearse(self, call: Call, loss_weight: float) -> tuple[Any, Mapping[str, Tensor]]:
        (executable, seed), state = self._agreed_executable(call), self._state
        function = to_function(executable.local, WITHOUT_RANDOMNESS)
        with WithoutRandomness():
            results, gradients, _ = self._execute(executable, function, call, loss_weight, seed)
        tensors, mesh = state.tensors(), mesh_of(executable.plan)
        return executable.captured.structure(results), {
            key: layouts.assembled(
                x.contiguous(), mesh, state.residences[key].updated, tensors[key].shape
            )
            for key, x in gradients.items()
        }

    def plain_model(self) -> nn.Module:
        self.initialize()
        return copy_with(
            self._task.model,
            lambda _, x: whole_value(x.detach()) if isinstance(x, DTensor) else x.detach().clone(),
        )

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[tuple[nn.Module, dict[int, Tensor]]]:
        with holding_copies(self._task.modules) as copies:
            yield self._task.model, copies

    def allocate(self) -> None:
        """Gives memory to what is on the meta device, for a checkpoint to be loaded into."""
        state, mesh = self._state, ProcessMesh(range(world.get_world_size()))
        for key, tensor in state.tensors().items():
            if tensor.is_meta:
                state.place(key, mesh, state.by_rows(tensor, mesh))
        self._note_versions()

    def initialize(self) -> None:
        if self._unset:
            self._forget_loaded()
            initialize(self._state, list(self._unset), self._seed)
            self._unset = {}

    def empty_state(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        """See `checkpoint.state.live.PlacesState`."""
        state = self._state
        mesh = state.mesh or ProcessMesh(range(world.get_world_size()))
        key = next(key for key, each in state.tensors().items() if each is parameter)
        residence = state.residences.get(key)
        placements = residence.updated if residence else state.by_rows(parameter, mesh)
        shape = layouts.seat_in(mesh).shape(parameter.shape, placements)
        return layouts.assembled(
            local_of(parameter).new_empty(shape, dtype=dtype), mesh, placements, parameter.shape
        )

    def _forget_loaded(self) -> None:
        tensors = self._state.tensors()
        self._unset = {k: x for k, x in self._unset.items() if x in (None, _version(tensors[k]))}

    def _note_versions(self) -> None:
        tensors = self._state.tensors()
        self._unset = {key: _version(tensors[key]) for key in self._unset}

    def _execute(
        self,
        executable: Executable,
        function: Callable[..., Any],
        call: Call,
        loss_weight: float,
        seed: int,
    ) -> Any:
        self.initialize()
        state, device, is_random = self._state, self._task.device, SEED in executable.local.inputs
        assert state.mesh is not None
        inputs: dict[str, Any] = {key: local_of(each) for key, each in state.tensors().items()}
        inputs |= {**executable.captured.constants, **executable.lines}
        inputs[SEED] = seed
        inputs[LOSS_WEIGHT] = torch.full((), loss_weight, dtype=torch.float32, device=device)
        for index, (tensor, placements) in enumerate(
            zip(call.tensors, executable.batch, strict=True)
        ):
            inputs[batch_key(index)] = layouts.piece(tensor, state.mesh, placements).to(device)
        if executable is not self._buffers_for:
            self._buffers_for, self._buffers = executable, self._buffers_of(executable)
        inputs |= self._buffers
        executable.has_run = True
        generators = torch.random.fork_rng([device] * (device.type == "cuda"), enabled=is_random)
        with generators, torch.autocast(device.type, enabled=False), _torch.without_autograd():
            return function(inputs)

    def _buffers_of(self, executable: Executable) -> dict[str, Tensor]:
        """Programs for other shapes mostly have the same ones, and take them over."""
        wanted = {key: type_of(node) for key, node in kept_buffers(executable.local).items()}
        old, self._buffers = self._buffers, {}
        old = {key: each for key, each in old.items() if TensorType.of(each) == wanted.get(key)}
        new = (key for key in wanted if key not in old)
        return old | {
            key: torch.empty(wanted[key].shape, dtype=wanted[key].dtype, device=self._task.device)
            for key in new
        }

    def _agreed_executable(self, call: Call) -> tuple[Executable, int]:
        """With the step's seed. If any rank has changed its model, all capture it again."""
        executable, state = self._executable(call), self._state
        is_stale = not executable.snapshot.is_current(state.tensors())
        seed, is_stale = self._check.agree(
            call.tensors, SEED in executable.local.inputs, not executable.has_run, is_stale
        )
        self._recaptures = self._recaptures + 1 if is_stale else 0
        if not is_stale:
            return executable, seed
        if self._recaptures == _RECAPTURES_BEFORE_WARNING:
            warnings.warn(
                "An attribute of the model or the loss changes before every step, so each is "
                "captured again, which is slow. Make it a tensor, and change that in place.",
                stacklevel=1,
            )
        self._cache.popitem()
        self._layers = modules_in(self._task.modules)
        assert state.mesh is not None
        self._forget_loaded()
        state.settle(state.mesh, state.residences)  # a tensor that was assigned is still whole
        self._note_versions()
        executable = self._executable(call)
        return executable, self._check.agree([], SEED in executable.local.inputs, False).seed

    def _executable(self, call: Call) -> Executable:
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
        executable = self.executables[call.mode] = self._cache[key]
        self.plan = executable.plan
        return executable

    def _compile(self, call: Call, trained: Sequence[str], batch: Sequence[Any]) -> Executable:
        state, task = self._state, self._task
        task.check(call)
        captured = _agreed(functools.partial(self._capture, call, trained))
        flow = Flow(captured.program)
        plan = self._planner.plan(flow, batch, self._is_settled)
        mesh, sharding, inputs = mesh_of(plan), sharding_of(plan), captured.program.inputs
        residences = {key: sharding.residence(inputs[key]) for key in state.tensors()}
        if (mesh, residences) != (state.mesh, state.residences):
            self._forget_loaded()
            state.settle(mesh, residences)
            self._note_versions()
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


def _version(tensor: Tensor) -> int:
    """A write to a distributed tensor is not counted on its local one, nor the other way round."""
    return version_of(tensor) + version_of(local_of(tensor))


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
