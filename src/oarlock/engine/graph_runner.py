"""Runs a step as this rank's program, and updates the state with its gradients."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.base.random import forked
from oarlock.comm import world
from oarlock.comm.reduce_op import ReduceOp
from oarlock.engine import layouts
from oarlock.engine.batch_check import BatchCheck
from oarlock.engine.call import Call
from oarlock.engine.compiler import Compiler, Executable
from oarlock.engine.initialize import DeferredValues
from oarlock.engine.runner import Runner, holding_copies
from oarlock.engine.state import ModelState, copy_with
from oarlock.engine.task import Task
from oarlock.engine.update import Update
from oarlock.engine.without_randomness import WITHOUT_RANDOMNESS, WithoutRandomness
from oarlock.program import _torch, products
from oarlock.program.capture import LOSS_WEIGHT, batch_key
from oarlock.program.program import TensorType, type_of
from oarlock.program.source import to_function
from oarlock.spmd.partition import SEED
from oarlock.spmd.passes import kept_buffers
from oarlock.tensor._torch import local_of
from oarlock.tensor.api import on_every_rank
from oarlock.tensor.mesh import ProcessMesh

_RECAPTURES_BEFORE_WARNING = 3


class GraphRunner(Runner):
    def __init__(self, task: Task, state: ModelState) -> None:
        self._task, self._state = task, state
        self._check = BatchCheck()
        is_on_meta = any(each.is_meta for each in state.tensors().values())
        self.deferred = DeferredValues(state, self._check.agree([], is_on_meta, is_first=True).seed)
        self.compiler = Compiler(task, state, self.deferred)
        #: How many calls in a row have found the model changed.
        self._recaptures = 0
        self._gradients: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self._buffers_for: Executable | None = None
        self._update: Update | None = None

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
            seat, stages = layouts.seat_in(state.mesh), world.get_world_size() // state.mesh.size
            copies = total.new_tensor(
                [
                    seat.copies(state.residences[key].updated)
                    * (1 if key in state.homes else stages)
                    for key in self._gradients
                ]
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

    def take_gradients(self) -> dict[str, Tensor]:
        """For an update that is made elsewhere: this rank's pieces, cut as their parameters are."""
        state, (gradients, self._gradients) = self._state, (self._gradients, {})
        for key, piece in gradients.items():
            if (residence := state.residences[key]).stored != residence.updated:
                assert state.mesh is not None
                whole = state.assembled(
                    key, piece, residence.updated, state.tensors()[key].shape, state.mesh
                )
                gradients[key] = layouts.piece(
                    whole, state.homes.get(key, state.mesh), residence.stored
                )
        return gradients

    def rehearse(self, call: Call, loss_weight: float) -> tuple[Any, Mapping[str, Tensor]]:
        (executable, seed), state = self._agreed_executable(call), self._state
        instead = products.faster_on(self._task.device) | WITHOUT_RANDOMNESS
        function = to_function(executable.local, instead)
        with WithoutRandomness():
            results, gradients, _ = self._execute(executable, function, call, loss_weight, seed)
        tensors, mesh = state.tensors(), executable.mesh
        return executable.captured.structure(results), {
            key: state.assembled(
                key, x.contiguous(), state.residences[key].updated, tensors[key].shape, mesh
            )
            for key, x in gradients.items()
        }

    def plain_model(self) -> nn.Module:
        self.initialize()
        return copy_with(
            self._task.model,
            lambda _, x: (
                on_every_rank(x.detach()) if isinstance(x, DTensor) else x.detach().clone()
            ),
        )

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[tuple[nn.Module, dict[int, Tensor]]]:
        with holding_copies(self._task.modules) as copies:
            yield self._task.model, copies

    def initialize(self) -> None:
        self.deferred.initialize()

    def empty_state(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        """See `checkpoint.state.live.PlacesState`."""
        state = self._state
        mesh = state.mesh or ProcessMesh(range(world.get_world_size()))
        key = next(key for key, each in state.tensors().items() if each is parameter)
        residence = state.residences.get(key)
        placements = residence.updated if residence else state.by_rows(parameter, mesh)
        shape = layouts.shape_of_piece(parameter.shape, state.homes.get(key, mesh), placements)
        local = local_of(parameter).new_empty(shape, dtype=dtype)
        return state.assembled(key, local, placements, parameter.shape, mesh)

    def _execute(
        self,
        executable: Executable,
        function: Callable[..., Any],
        call: Call,
        loss_weight: float,
        seed: int,
    ) -> Any:
        self.initialize()
        state, device, is_random = self._state, self._task.device, executable.is_random
        inputs: dict[str, Any] = {key: local_of(each) for key, each in state.tensors().items()}
        inputs |= {**executable.captured.constants, **executable.lines}
        inputs[SEED] = seed
        inputs[LOSS_WEIGHT] = torch.full((), loss_weight, dtype=torch.float32, device=device)
        for index, (tensor, wanted) in enumerate(zip(call.tensors, executable.batch, strict=True)):
            tensor = on_every_rank(tensor) if executable.pipeline else tensor
            inputs[batch_key(index)] = layouts.piece(tensor, executable.mesh, wanted).to(device)
        if executable is not self._buffers_for:
            self._buffers_for, self._buffers = executable, self._buffers_of(executable)
        inputs |= self._buffers
        executable.has_run = True
        generators = forked([device], enabled=is_random)
        with generators, torch.autocast(device.type, enabled=False), _torch.without_autograd():
            if executable.pipeline is None:
                return function(inputs)
            results, gradients, updates = executable.pipeline.run(function, inputs)
        foreign = filter(state.is_foreign, executable.captured.program.outputs.gradients)
        return results, gradients | {key: inputs[key].new_empty(0) for key in foreign}, updates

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
            call.tensors, executable.is_random, not executable.has_run, is_stale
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
        self.compiler.forget_latest()
        executable = self._executable(call)
        return executable, self._check.agree([], executable.is_random, False).seed

    def _executable(self, call: Call) -> Executable:
        executable = self.compiler.executable(call)
        self.plan = executable.plan
        return executable
