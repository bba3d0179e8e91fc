"""This module keeps a PyTorch optimizer's parameters in step with the other trainers'."""

import weakref
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from oarlock.base._torch import after_backward, current_backward
from oarlock.base.errors import UsageError
from oarlock.compat.fleet.frozen import FrozenParameterCheck
from oarlock.parallel.sync import are_averaged
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.parallel.weighting.uneven import weight_on_servers
from oarlock.sparse.embedding import client_of, gradient_of, tables_of
from oarlock.sparse.servers.blocks import blocks_of
from oarlock.sparse.servers.connection import Servers, SyncMode
from oarlock.sparse.servers.replica import TrainerReplica


class _GradientAverager:
    """At the end of a backward pass, this averages all optimizers' gradients, in the same order on
    every trainer.
    """

    def __init__(self) -> None:
        self.replicas: list[OptimizerReplica] = []
        #: This is the weight that `weigh_batch` has set.
        self.weight: float | None = None
        self._queued_in = -1

    def notice(self, _: Tensor) -> None:
        if self._queued_in != current_backward():
            self._queued_in = current_backward()
            after_backward(self._average)

    def _average(self) -> None:
        weight = weight_on_servers(self.weight)
        for each in self.replicas:
            each.average(weight)


class _UndistributedOptimizerCheck:
    """This check refuses the optimizers that would train a copy on every trainer."""

    def __init__(self) -> None:
        self._seen, self._shared = weakref.WeakSet[optim.Optimizer](), set[Tensor]()
        self._hook: RemovableHandle | None = None

    def watch(self) -> None:
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)

    def excuse(self, parameters: list[Tensor]) -> None:
        self.watch()
        self._shared.update(parameters)

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._shared = None, set()

    def _before_step(self, optimizer: optim.Optimizer, *_: Any) -> None:
        if optimizer in self._seen:
            return
        anchors = {table.anchor for table, _ in tables_of(optimizer)}
        if (own := {*parameters_of(optimizer)} - self._shared - anchors) and not are_averaged(own):
            raise UsageError(
                f"Each trainer would train its own copy of this {type(optimizer).__name__}'s "
                "parameters. To train one model, pass it through fleet.distributed_optimizer too."
            )
        self._seen.add(optimizer)


AVERAGER, UNDISTRIBUTED = _GradientAverager(), _UndistributedOptimizerCheck()


class OptimizerReplica(TrainerReplica):
    def __init__(self, optimizer: optim.Optimizer, servers: Servers, mode: SyncMode) -> None:
        if any(getattr(each, "optimizer", None) is optimizer for each in servers.members):
            raise UsageError("This optimizer has been distributed already.")
        self.optimizer, self._tables = optimizer, [table for table, _ in tables_of(optimizer)]
        self._all, anchors = parameters_of(optimizer), {id(each.anchor) for each in self._tables}
        stem = f"optimizer_{len(servers.members)}.parameter"
        self._dense = {f"{stem}_{i}": x for i, x in enumerate(self._all) if id(x) not in anchors}
        shapes = {name: each.shape for name, each in self._dense.items()}
        super().__init__(servers, mode, blocks_of(shapes, range(servers.count)))
        self._hooked: set[int] = set()
        self.frozen = FrozenParameterCheck() if servers.role.trainers > 1 else None
        self.begin()
        optimizer.register_step_pre_hook(self._before_step)
        if servers.role.trainers > 1:
            UNDISTRIBUTED.excuse(self._all)
        if mode.is_async:
            optimizer.register_step_post_hook(lambda *_: self.stepped())
        elif self.is_in_step:
            AVERAGER.replicas.append(self)
            self._hook()

    def parameters(self) -> dict[str, Tensor]:
        return self._dense

    def state(self) -> Any:
        return [each.detach().cpu() for each in self._dense.values()], self.optimizer.state_dict()

    @torch.no_grad()
    def adopt(self, state: Any) -> None:
        for own, theirs in zip(self._dense.values(), state[0], strict=True):
            own.copy_(theirs)
        self.optimizer.load_state_dict(state[1])

    def average(self, weight: float) -> None:
        for table in self._tables:
            if (anchor := table.anchor).requires_grad and anchor.grad is None:
                anchor.grad = torch.zeros_like(anchor)
        tables = {
            client_of(each).opened_name(): (gradient_of(each), each.anchor.grad)
            for each in self._tables
            if each.anchor.grad is not None
        }
        own = {name: each.grad for name, each in self._dense.items() if each.grad is not None}
        rates = [float(group["lr"]) for group in self.optimizer.param_groups if "lr" in group]
        means = self.averaged(own, tables, weight, f"a backward pass at the learning rates {rates}")
        for name, each in self._dense.items():
            each.grad = means[name].to(each.device) if name in means else None

    def _hook(self) -> None:
        for each in (x for x in self._all if x.requires_grad and id(x) not in self._hooked):
            each.register_post_accumulate_grad_hook(AVERAGER.notice)
            self._hooked.add(id(each))

    def _before_step(self, *_: Any) -> None:
        if self.frozen:
            self.frozen.stop_watching()
        if len(parameters_of(self.optimizer)) != len(self._all):
            raise UsageError("An optimizer cannot gain parameters once it has been distributed.")
        if are_averaged(self._all):
            raise UsageError(
                "Both DataParallel and the servers average this optimizer's gradients. Drop "
                "DataParallel, or distribute only an optimizer that has the tables alone."
            )
        self.notice_loads()
        if self.is_in_step:
            self._hook()  # some may have been unfrozen
