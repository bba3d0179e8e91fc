"""Runs a step as the user's own Python, with each operator sharded as it is called."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.base.errors import UsageError
from oarlock.base.random import forked, seed_only
from oarlock.comm import world
from oarlock.comm.error_barrier import ErrorBarrier
from oarlock.planner.planned import Planned
from oarlock.planner.plans import Plan, Traffic
from oarlock.program import products
from oarlock.program._torch import pytree
from oarlock.program.attributes import lending
from oarlock.program.trees import flatten
from oarlock.runtime import _torch, layouts
from oarlock.runtime.call import Call
from oarlock.runtime.digests import Contents
from oarlock.runtime.eager import survivors
from oarlock.runtime.eager.draws import Draws
from oarlock.runtime.eager.functions import Functions, Reshard
from oarlock.runtime.eager.gradients import GradientCollector
from oarlock.runtime.eager.interpreter import Interpreter
from oarlock.runtime.eager.kernels import Kernels
from oarlock.runtime.eager.memory import MemoryMeter
from oarlock.runtime.eager.operands import Operands
from oarlock.runtime.eager.recompute import recomputing
from oarlock.runtime.eager.values import Activation
from oarlock.runtime.eager.weights import Weights
from oarlock.runtime.outcome import Outcome
from oarlock.runtime.state import RETIRED, ModelState
from oarlock.runtime.task import NO_COLLECTIVES, Task
from oarlock.runtime.without_randomness import (
    WITHOUT_RANDOMNESS,
    WithoutRandomness,
    unfused_attention,
)
from oarlock.spmd.placement import PARTIAL, Placements
from oarlock.spmd.resharder import Resharder
from oarlock.tensor import dtensors
from oarlock.tensor._torch import local_of
from oarlock.tensor.api import annotations_go_to, on_every_rank
from oarlock.tensor.layout import Layout
from oarlock.tensor.patches import fill_from


class EagerRunner:
    """For one plan."""

    def __init__(
        self,
        task: Task,
        state: ModelState,
        planned: Planned,
        tensor_axes: Collection[int],
        contents: Contents,
    ) -> None:
        self.task, self.state, self.planned, self.contents = task, state, planned, contents
        self.weights = Weights(state, planned, tensor_axes)
        mesh = self.weights.mesh
        self.groups = [world.member_transport(mesh.get_group(name)) for name in mesh.dim_names]
        self._kernels = Kernels(layouts.seat_in(mesh), products.faster_on(task.device))
        names, granularity = task.recomputed_layers(), task.strategy.recompute.granularity
        if (pipeline := planned.plan.pipeline) and pipeline.recompute != "none":
            names, granularity = [*planned.workload.recomputable], pipeline.recompute
        self.recomputed = [*map(task.model.get_submodule, names)], granularity == "selective"

    def run(self, call: Call, loss_weight: float, seed: int, is_dry: bool) -> Outcome:
        """A dry run draws constants, and leaves the model's tensors and attributes as they were."""
        task, kernels = self.task, self._kernels
        kernels.trim()
        with contextlib.ExitStack() as stack:
            stack.enter_context(forked([task.device]))
            seed_only([task.device], seed)
            if is_dry:
                kernels = Kernels(
                    kernels.seat, products.faster_on(task.device) | WITHOUT_RANDOMNESS
                )
                stack.enter_context(lending(task.modules, {}))
                stack.enter_context(WithoutRandomness())
                stack.enter_context(unfused_attention(task.device))
            return _Step(self, kernels, call, seed).run(loss_weight, is_dry)


class _Step:
    def __init__(self, runner: EagerRunner, kernels: Kernels, call: Call, seed: int) -> None:
        self._runner, self._kernels, self._call = runner, kernels, call
        self._task, self._state, self._weights = runner.task, runner.state, runner.weights
        self._plan, self._tensors = runner.planned.plan, runner.state.tensors()
        self._job = world.member_transport(None)
        self._barrier = ErrorBarrier(self._job)
        self._resharder = Resharder(kernels.seat, runner.groups, self._barrier.check)
        self._operands = Operands(
            kernels,
            self._resharder,
            runner.contents,
            self._adopt,
            self._weights.usual,
            not self._plan.regather,
        )
        #: By their memory, the plain tensors that the step has written to, with their old values.
        self._overwritten: dict[int, tuple[Any, Any]] = {}
        self._meter, self._draws = (
            self._memory_meter(),
            Draws(seed, kernels.seat, self._task.device),
        )
        self._interpreter = Interpreter(
            kernels,
            self._operands,
            self._draws,
            self._back_up,
            self._meter.count if self._meter else None,
        )

    def run(self, loss_weight: float, is_dry: bool) -> Outcome:
        """It ends on all ranks alike. If it raises, no tensor has changed."""
        is_kept = False
        try:
            batch = self._declare_inputs()
            with self._barrier.guarding():
                returned, gradients = self._forward_and_backward(batch, loss_weight)
            if not is_dry:
                self._write_back()
            survivors.make_whole(self._operands, self._interpreter, self._job)
            is_kept = not is_dry
        finally:
            survivors.release(self._operands)
            if not is_kept:
                self._undo()
        return Outcome(returned, gradients, bool(self._draws), self._as_it_ran())

    def _declare_inputs(self) -> list[Tensor]:
        """Tells the interpreter of the state and the batch, and returns the second."""
        operands, device = self._operands, self._task.device
        largest = max(self._call.tensors, key=Tensor.numel, default=None)
        from_batch = Activation(len(largest) if largest is not None and largest.dim() else 0)
        batch = [x if isinstance(x, DTensor) else x.to(device) for x in self._call.tensors]
        for digest, (key, each) in enumerate(self._tensors.items()):
            source = self._weights.source(key) if isinstance(each, nn.Parameter) else None
            if type(each) is DTensor:
                operands.declare_distributed(each, *self._weights.stored(key, each), digest, source)
            elif hasattr(each, "_is_retired"):
                raise UsageError(RETIRED.format("The optimizer"))
            else:
                operands.declare_given(each, digest, source)
        for digest, each in enumerate(batch, len(self._tensors)):
            if isinstance(each, DTensor):
                local, placements = self._adopt(each)
                if placements == self._kernels.whole and not each.requires_grad:
                    batch[digest - len(self._tensors)] = each = local.to(device)
                else:
                    operands.declare_distributed(
                        each, local.to(device), placements, digest, from_batch
                    )
                    continue
            operands.declare_given(each, digest, from_batch)
        return batch

    def _forward_and_backward(
        self, batch: list[Tensor], loss_weight: float
    ) -> tuple[Any, dict[str, Tensor]]:
        state, interpreter, trains = self._state, self._interpreter, self._call.mode == "train"
        updated = {
            key: self._weights.on_every_stage(state.residences[key].updated)
            for key in (state.trained(self._tensors) if trains else ())
        }
        collector = GradientCollector(
            interpreter, self._kernels, self._resharder, updated, self._plan.bucket_bytes
        )
        with (
            collector.collecting(self._tensors),
            self._interpreting(),
            torch.set_grad_enabled(trains),
        ):
            with recomputing(*self._runner.recomputed, self._task.device):
                loss, returned = self._task.run(self._call, batch)
            leaves, spec = flatten(returned)
            tensors = [each for each in leaves if isinstance(each, Tensor)]
            wholes = iter([interpreter.whole(each) for each in tensors])
            digests = [interpreter.digest_of(each) for each in tensors]
            del returned, tensors
            leaves = [next(wholes) if isinstance(each, Tensor) else each for each in leaves]
            if loss is not None and trains:
                with torch.autocast(self._task.device.type, enabled=False):
                    _torch.backward(
                        loss, torch.full((), loss_weight, dtype=loss.dtype, device=loss.device)
                    )
        written = [
            self._operands.digest_of_memory(memory) for memory, _ in self._overwritten.values()
        ]
        self._barrier.check(hash((collector.digest, *digests, *written)))
        gradients = {
            k: x.new_empty(0) if state.is_foreign(k) else x for k, x in collector.reduced.items()
        }
        return pytree.tree_unflatten(leaves, spec), gradients

    @contextlib.contextmanager
    def _interpreting(self) -> Iterator[None]:
        torch.clear_autocast_cache()  # an autocast around the step keeps the casts of weights
        with (
            # Or a GPU's backward would run in a thread of its own, without this one's context.
            torch.autograd.set_multithreading_enabled(False),
            annotations_go_to(self._annotated),
            world.refusing_collectives(NO_COLLECTIVES),
            _torch.without_compiling(),
            Functions(self._interpreter),
            self._interpreter,
        ):
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    def _annotated(self, tensor: Tensor, layout: Layout) -> Tensor:
        """One for another mesh than the plan's could only have changed the step's speed."""
        if layout.mesh != self._weights.mesh:
            return tensor
        placements = layouts.from_layout(layout, tensor.shape)
        return Reshard.apply(tensor, self._interpreter, placements)  # type: ignore[no-any-return]

    def _adopt(self, tensor: DTensor) -> tuple[Tensor, Placements]:
        """This rank's part of a distributed tensor that is not the model's."""
        mesh, layout = self._weights.mesh, dtensors.layout_of(tensor)
        with world.refusing_collectives(""), _torch.below_dispatch():
            placements = layouts.from_layout(layout, tensor.shape) if layout.mesh == mesh else ()
            if (
                placements
                and PARTIAL not in placements
                and layouts.lies_so(tensor, mesh, placements)
            ):
                return local_of(tensor).detach(), placements
            self._barrier.check()
            return on_every_rank(tensor.detach()), self._kernels.whole

    def _back_up(self, tensor: Tensor) -> None:
        """A rank that fails stops sooner than the others, whose writes must then be taken back."""
        if (
            self._operands.is_given(tensor)
            and id(memory := tensor.untyped_storage()) not in self._overwritten
        ):
            self._overwritten[id(memory)] = memory, memory.clone()

    def _undo(self) -> None:
        for memory, before in self._overwritten.values():
            if memory.nbytes() == before.nbytes():
                memory.copy_(before)
        self._state.put_back(self._tensors)

    def _write_back(self) -> None:
        """A write to a distributed tensor has so far only changed what the step sees of it."""
        keys = {id(each): key for key, each in self._tensors.items()}
        for tensor, alias in self._operands.distributed.values():
            if not alias.writes[0]:
                continue
            with torch.no_grad():
                if (key := keys.get(id(tensor))) is None:
                    fill_from(
                        tensor,
                        self._operands.whole(alias.value),
                        "A tensor that the step writes to",
                    )
                    continue
                stored = self._weights.on_every_stage(self._state.residences[key].stored)
                new = self._operands.local(alias.value, stored)
                if not self._state.is_foreign(key):
                    local_of(tensor).copy_(new)

    def _memory_meter(self) -> MemoryMeter | None:
        if self._task.strategy.memory_limit is None:
            return None
        memory, stored = self._plan.memory, [local_of(each) for each in self._tensors.values()]
        gradients = sum(
            local_of(self._tensors[key]).nbytes for key in self._state.trained(self._tensors)
        )
        gradients *= self._call.mode == "train"
        meter = MemoryMeter(
            memory["parameters"] + memory["optimizer"] + gradients, self._plan.memory_limit
        )
        for each in stored:
            meter.ignore(each)
        return meter

    def _as_it_ran(self) -> Plan:
        plan, (calls, nbytes) = self._plan, (self._resharder.calls, self._resharder.nbytes)
        collectives = [
            Traffic(
                name + f" for {purpose}" * bool(purpose), axis, count, nbytes[name, axis, purpose]
            )
            for (name, axis, purpose), count in sorted(calls.items())
        ]
        without_rules = sorted(self._interpreter.without_rules)
        return replace(as_eager(plan), collectives=collectives, replicated_operators=without_rules)


def as_eager(plan: Plan) -> Plan:
    origin = f"eager, {plan.origin.removeprefix('eager, ')}"
    return replace(plan, origin=origin, step_seconds=None)
