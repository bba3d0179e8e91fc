"""Runs the step eagerly, under `DataParallel` or ZeRO: for a model that cannot be captured."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from oarlock.base.errors import ArgumentError, PlanError
from oarlock.base.random import forked
from oarlock.base.sizes import format_size
from oarlock.comm import world
from oarlock.engine.batch_check import BatchCheck
from oarlock.engine.call import Call
from oarlock.engine.global_outputs import Share
from oarlock.engine.planning import memory_limit
from oarlock.engine.runner import Runner, holding_copies
from oarlock.engine.state import ModelState, copy_with
from oarlock.engine.task import Task
from oarlock.engine.update import traits_of
from oarlock.engine.without_randomness import WithoutRandomness, unfused_attention
from oarlock.parallel.clip import clip_grad_norm_
from oarlock.parallel.data_parallel import DataParallel
from oarlock.parallel.zero.api import group_sharded_parallel
from oarlock.planner.plans import Plan, TensorPlan
from oarlock.spmd.collectives import reseed
from oarlock.tensor._torch import local_of
from oarlock.tensor.api import whole_value

_LEVELS = (None, "os", "os_g", "p_g_os")
# At stage 3, this many blocks of weights and of their gradients are whole at a time.
_WHOLE_BLOCKS = 4


class EagerRunner(Runner):
    def __init__(self, task: Task, state: ModelState) -> None:
        _check_settings(task, state)
        self._task, self._state, self._check = task, state, BatchCheck()
        self._skeleton = copy_with(task.model, lambda _, each: each.detach().to("meta"))
        self._has_run = False
        self._loss_reads_tensors = False
        block = min(sum(each.numel() for each in task.model.parameters()) // 16 + 1, 2**23)
        stage, self.plan = _chosen(task, state, block)
        for name in task.recomputed_layers():
            layer = task.model.get_submodule(name)
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        self._model: nn.Module = task.model
        self.optimizer = state.optimizer
        if self.optimizer is not None and (level := _LEVELS[stage]):
            self._model, self.optimizer, _ = group_sharded_parallel(
                task.model, self.optimizer, level, buffer_max_size=block, segment_size=0
            )
        elif self.optimizer is not None:
            self._model = DataParallel(task.model, find_unused_parameters=True)

    def prepare(self, call: Call) -> None:
        pass

    def run(self, call: Call, loss_weight: float) -> Any:
        task = self._task
        if not self._has_run:
            task.check(call)
        seed = self._check.agree(call.tensors, task.model.training, not self._has_run).seed
        self._has_run = True
        batch = [whole_value(each.detach()).to(task.device) for each in call.tensors]
        share = Share(batch)
        args, kwargs, _ = call.arguments([share.of(each) for each in batch])
        with forked([task.device]), torch.set_grad_enabled(call.mode == "train"):
            reseed(seed, world.get_rank(), task.device)
            with task.autocast():
                with share.counting_globally():
                    outputs = self._model(*args, **kwargs)
                reseed(seed, -1, task.device)
                loss, returned = self._finish(call, share, outputs, call.arguments(batch)[2])
            if loss is not None and call.mode == "train":
                (loss * loss_weight).backward()
        return share.detached(returned)

    def gradient_norm(self) -> Tensor:
        tensors = self._state.tensors()
        optimized = [tensors[key] for key in self._state.trained(tensors)]
        return clip_grad_norm_(optimized, math.inf).float()

    def update(self, factor: Tensor | float) -> None:
        assert self.optimizer is not None
        if isinstance(factor, Tensor) or factor != 1:
            for each in self._trained().values():
                if each.grad is not None:
                    local_of(each.grad).mul_(factor)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.drop_gradients()  # those of parameters that the optimizer does not have

    def drop_gradients(self) -> None:
        for each in self._trained().values():
            each.grad = None

    def rehearse(self, call: Call, loss_weight: float) -> tuple[Any, Mapping[str, Tensor]]:
        trained = self._trained()
        earlier = {key: each.grad.clone() for key, each in trained.items() if each.grad is not None}
        buffers = [(each, each.clone()) for root in self._task.modules for each in root.buffers()]
        self.drop_gradients()
        try:
            with WithoutRandomness(), unfused_attention(self._task.device):
                returned = self.run(call, loss_weight)
            return returned, {k: x.grad.clone() for k, x in trained.items() if x.grad is not None}
        finally:
            for key, each in trained.items():
                each.grad = earlier.get(key)
            for buffer, before in buffers:
                buffer.copy_(before)

    def plain_model(self) -> nn.Module:
        tensors = self._state.tensors()
        model = copy_with(self._skeleton, lambda key, _: whole_value(tensors[key].detach()).clone())
        for theirs, ours in zip(model.modules(), self._task.model.modules(), strict=True):
            theirs.training = ours.training
        for key, each in model.named_parameters():
            each.requires_grad_(tensors[key].requires_grad)
        return model

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[tuple[nn.Module, dict[int, Tensor]]]:
        """The user's model has the wrapper's hooks, so a copy runs."""
        model, tensors = self.plain_model(), self._state.tensors()
        made = {id(tensors[k]): x for k, x in (*model.named_parameters(), *model.named_buffers())}
        with holding_copies(self._task.modules, made) as copies:
            yield model, copies

    def _trained(self) -> dict[str, Tensor]:
        return {key: each for key, each in self._state.tensors().items() if each.requires_grad}

    def _finish(
        self, call: Call, share: Share, outputs: Any, label: Any
    ) -> tuple[Tensor | None, Any]:
        """A loss that only picks the model's own is spared the gathering of the logits."""
        if call.mode != "predict" and not label and not self._loss_reads_tensors:
            try:
                finished = self._task.finish(call, share.joined(outputs, scalars_only=True), label)
                if not share.has_placeholders(finished):
                    return finished
            except (RuntimeError, NotImplementedError):  # if it is the user's, it comes again below
                pass
            self._loss_reads_tensors = True
        return self._task.finish(call, share.joined(outputs), label)


def _check_settings(task: Task, state: ModelState) -> None:
    strategy, size = task.strategy, world.get_world_size()
    tensors = state.tensors().values()
    conflicts = {
        "fused_passes": strategy.fused_passes.enable,
        "a pipeline": strategy.pipeline.enable,
        "a saved plan": strategy.plan is not None,
        'amp.level "o2"': strategy.amp.enable and strategy.amp.level == "o2",
        "a sharding.degree below the number of ranks": strategy.sharding.enable
        and (strategy.sharding.degree or size) != size,
        "a model on the meta device": any(each.is_meta for each in tensors),
        "distributed parameters": any(isinstance(each, DTensor) for each in tensors),
    }
    for what, is_there in conflicts.items():
        if is_there:
            raise ArgumentError(f"full_graph=False cannot be combined with {what}.")


def _chosen(task: Task, state: ModelState, block: int) -> tuple[int, Plan]:
    """The lowest stage at which the state fits. Activations are unknown, and not counted."""
    size = world.get_world_size()
    limit = memory_limit(task.strategy, task.device)
    sharding = task.strategy.sharding
    tensors, multiples = state.tensors(), traits_of(state, accumulates=False).state
    weights, gradients = (sum(tensors[key].nbytes for key in keys) for keys in (tensors, multiples))
    moments = int(sum(tensors[key].nbytes * multiple for key, multiple in multiples.items()))
    whole = _WHOLE_BLOCKS * max(
        (max(x.nbytes, block * x.itemsize) for x in task.model.parameters()), default=0
    )
    needs = {
        stage: {
            "parameters": weights // size + min(whole, weights) if stage == 3 else weights,
            "optimizer": moments // (size if stage >= 1 else 1),
            "gradients": gradients // (size if stage >= 2 else 1),
        }
        for stage in ([sharding.stage] if sharding.enable else range(4) if multiples else [0])
    }
    totals = {stage: sum(each.values()) for stage, each in needs.items()}
    if (stage := next((stage for stage, total in totals.items() if total <= limit), None)) is None:
        least = min(totals.values())
        raise PlanError(
            f"The state does not fit in {format_size(limit)} a rank at any ZeRO stage. Without "
            f"activations, the smallest memory_limit that would do is {least} bytes."
        )
    parameters = {
        key: TensorPlan([*x.shape], _rows_if(stage >= 3, x), _rows_if(stage >= 1, x))
        for key, x in task.model.named_parameters()
    }
    origin = f"eager, {f'ZeRO stage {stage}' if stage else 'data parallel'}"
    return stage, Plan([size], [*range(size)], origin, parameters, None, needs[stage], limit)


def _rows_if(is_cut: bool, tensor: Tensor) -> list[str]:
    return [f"S0/1x{len(tensor)}" if is_cut and tensor.dim() else "R"]
