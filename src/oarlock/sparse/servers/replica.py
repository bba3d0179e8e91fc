"""The servers keep each trainer's replica of the dense parameters in step with the others.

Servers only add: gradients in a synchronous job, and otherwise the parameters' changes. The dense
optimizer runs on each trainer, so any optimizer will do, and its state is saved as usual.
"""

import functools
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.base._torch import version_of
from oarlock.base.errors import CollectiveMismatchError, UsageError
from oarlock.sparse.anchor_gradient import assign, terms_of
from oarlock.sparse.gradient import GradientTerms, TableGradient
from oarlock.sparse.ids import ByIds, places_by_server
from oarlock.sparse.servers.blocks import DenseBlock
from oarlock.sparse.servers.connection import Servers, SyncMode

#: This maps each table's name to its gradient and its anchor's gradient.
Tables = Mapping[str, tuple[TableGradient, Tensor]]


class TrainerProgress(NamedTuple):
    steps: int
    #: The norms of the parameters show whether two trainers have the same values.
    norms: list[float]


class TrainerReplica(ABC):
    def __init__(self, servers: Servers, mode: SyncMode, blocks: Sequence[DenseBlock]) -> None:
        self.mode, self._servers, self._blocks = mode, servers, blocks
        self._steps = self._steps_at_barrier = 0
        self._lock = threading.RLock()
        #: In an asynchronous job, these are the parameters as the servers last had them.
        self._base: dict[str, Tensor] = {}
        self._versions: dict[str, tuple[int, int]] = {}
        servers.set_mode(mode)

    @property
    def is_in_step(self) -> bool:
        return self._servers.is_in_step

    @abstractmethod
    def parameters(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def state(self) -> Any:
        """Return everything that steps change: the parameters and the optimizer's state."""

    @abstractmethod
    def adopt(self, state: Any) -> None: ...

    def begin(self) -> None:
        """Start every trainer from the first trainer's values."""
        if self.mode.is_async and self._servers.role.index == 0:
            self._replace(self.parameters())
        shapes = [list(each.shape) for each in self.parameters().values()]
        self._follow(0, f"the start of a job that is {self.mode}, with the shapes {shapes}")
        if self.mode.is_async:
            self._remember(self.parameters())
        self._servers.note_barrier()
        self._servers.members.append(self)

    def averaged(
        self, gradients: Mapping[str, Tensor], tables: Tables, weight: float, step: str = "a step"
    ) -> dict[str, Tensor]:
        """Return the trainers' weighted mean gradients.

        Those of tables stay on the servers, which return their norms.
        """
        servers, self._steps = self._servers, self._steps + 1
        rows: list[dict[str, Any]] = [{} for _ in range(servers.count)]
        for name, (gradient, anchors) in tables.items():
            own, averaged = terms_of(anchors, gradient)
            places = places_by_server(own.ids, servers.count) if own else ()
            for server, terms in enumerate(rows):
                terms[name] = GradientTerms(own and own.at(places[server]), averaged)
        call, by_server = servers.call(step), zip(self._by_server(gradients), rows, strict=True)
        means, squares = zip(
            *servers.each("average", [(call, weight, *each) for each in by_server]), strict=True
        )
        for name, (gradient, anchors) in tables.items():
            norm = sum(each[name] for each in squares) ** 0.5
            fetch = functools.partial(self._fetch_mean, name)
            assign(anchors, gradient, GradientTerms(averaged=1.0), norm, fetch)
        return self._joined(means)

    def _fetch_mean(self, table: str) -> list[ByIds]:
        return [each for each in self._servers.all("mean_gradient", table) if each]

    def notice_loads(self) -> None:
        """Send the servers what has changed outside a step, as by a checkpoint.

        It replaces their values, and is not added.
        """
        with self._lock:
            if not self.mode.is_async or self._versions == (now := self._versions_now()):
                return
            loaded = {k: x for k, x in self.parameters().items() if now[k] != self._versions[k]}
            with self._servers.once(", ".join(loaded)) as is_first:
                if is_first:
                    self._replace(loaded)
            self._remember(loaded)

    def stepped(self) -> None:
        """Count a step of an asynchronous job, and exchange changes when that is due."""
        with self._lock:
            self._steps += 1
            if self._steps % (self.mode.local_steps or 1) == 0:
                self._exchange_changes()
                if self.mode.local_steps:
                    self._servers.write_back()
            self._versions = self._versions_now()

    def flush(self) -> None:
        if self.mode.is_async:
            self.notice_loads()
            self._exchange_changes()

    def progress(self) -> TrainerProgress:
        compared = self.parameters().values() if self.is_in_step else ()
        return TrainerProgress(
            self._steps, [float(each.detach().float().norm()) for each in compared]
        )

    def catch_up(self, progress: dict[int, TrainerProgress]) -> None:
        if self.mode.is_async:
            self._exchange_changes()
            return
        leader = max(progress, key=lambda each: progress[each].steps)
        if any(each != progress[leader] for each in progress.values()):
            self._follow(leader, "catching up")
        has_stepped = progress[leader].steps > self._steps_at_barrier
        self._steps = self._steps_at_barrier = progress[leader].steps
        if has_stepped:
            _refuse_drift(progress, leader)

    def _follow(self, leader: int, what: str) -> None:
        servers, leads = self._servers, self._servers.role.index == leader
        offers = servers.one(
            0, "gather", servers.call(what), self.state() if leads else None, False
        )
        if leader not in offers:
            raise CollectiveMismatchError(f"Trainer {leader} has gone past {what}.")
        if not leads:
            self.adopt(offers[leader])

    def _replace(self, parameters: Mapping[str, Tensor]) -> None:
        self._servers.each(
            "exchange_blocks", [(each, False) for each in self._by_server(parameters)]
        )

    @torch.no_grad()
    def _exchange_changes(self) -> None:
        parameters = self.parameters()
        share = 1 / self._servers.role.trainers if self.mode.local_steps else 1
        changes = {name: (x - self._base[name]).mul_(share) for name, x in parameters.items()}
        sums = self._servers.each(
            "exchange_blocks", [(each, True) for each in self._by_server(changes)]
        )
        for name, value in self._joined(sums).items():
            self._base[name] = value.to(parameters[name].device)
            parameters[name].data.copy_(value)  # autograd must not mind: other threads go on
        self._versions = self._versions_now()

    def _remember(self, parameters: Mapping[str, Tensor]) -> None:
        self._base |= {name: x.detach().clone() for name, x in parameters.items()}
        self._versions = self._versions_now()

    def _versions_now(self) -> dict[str, tuple[int, int]]:
        return {name: (x.data_ptr(), version_of(x)) for name, x in self.parameters().items()}

    def _by_server(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        by_server: list[dict[str, Tensor]] = [{} for _ in range(self._servers.count)]
        for name, parameter, rows, server in self._blocks:
            if (tensor := tensors.get(parameter)) is not None:
                narrow = tensor.narrow_copy if tensor.is_sparse else tensor.narrow
                piece = tensor if rows is None else narrow(0, rows.start, len(rows))
                by_server[server][name] = piece.detach().cpu()
        return by_server

    def _joined(self, answers: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        found, pieces = {k: x for each in answers for k, x in each.items()}, defaultdict(list)
        for block in self._blocks:
            if block.name in found:
                pieces[block.parameter].append(found[block.name])
        return {name: torch.cat(each) if each[1:] else each[0] for name, each in pieces.items()}


def _refuse_drift(progress: Mapping[int, TrainerProgress], leader: int) -> None:
    """Raise if trainers differ after the same steps, by more than their machines' rounding
    explains.
    """
    steps, norms = progress[leader]
    for trainer, own in progress.items():
        if own.steps == steps and not np.allclose(own.norms, norms, rtol=1e-3, equal_nan=True):
            raise UsageError(
                f"After the same steps, trainer {trainer} had other parameters than trainer "
                f"{leader}, so those steps may have mixed the gradients of different models. Look "
                "for a load or a change that only some trainers make, and call "
                "fleet.barrier_worker() before and after it."
            )
