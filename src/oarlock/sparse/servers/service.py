"""This module is a parameter server. Trainers call the public methods of `Service`."""

import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base import network
from oarlock.base.errors import ArgumentError, UnavailableError
from oarlock.base.words import counted
from oarlock.checkpoint import preemption
from oarlock.checkpoint.streamed import Deferred
from oarlock.rpc.server import Server
from oarlock.sparse.gradient import GradientTerms
from oarlock.sparse.ids import ByIds, add_rows, distinct, summed
from oarlock.sparse.rules import RowUpdateRule, Shrink
from oarlock.sparse.servers.rendezvous import LoadVersion, Rendezvous
from oarlock.sparse.servers.role import ProcessRole
from oarlock.sparse.spec import TableSpec
from oarlock.sparse.table import Table

#: A call names the trainer that is calling, and how it describes the call.
TrainerCall = tuple[int, str]
_connection = threading.local()


def answer(method: str, *arguments: Any) -> Any:
    return getattr(_connection.service, method)(*arguments)


class Service:
    def __init__(self, role: ProcessRole) -> None:
        self.role = role
        #: These are this server's shards of the tables, by name.
        self.tables: dict[str, Table] = {}
        #: These are the dense tensors that it was started with, by name.
        self.loaded: dict[str, Deferred] = {}
        self._opened: dict[str, TableSpec] = {}
        self._blocks: dict[str, Tensor] = {}
        self._averaged: dict[str, ByIds] = {}
        #: For each table, this counts each trainer's steps since the latest mean.
        self._steps_asked = defaultdict[str, Counter[int]](Counter)
        self._rendezvous, self._lock = Rendezvous(role.trainers), threading.Lock()

    def serve(self) -> None:
        """Serve until every trainer has stopped."""
        own, secret = self.role.servers[self.role.index], self.role.secret
        try:
            listener = network.listener(*own)
        except OSError as error:
            where = f"Server {self.role.index} cannot listen at {network.endpoint(*own)}"
            raise UnavailableError(f"{where}: {error}") from None
        with contextlib.closing(Server(listener, secret, self._session)) as server:
            preemption.catch()
            server.start()
            self._rendezvous.await_the_end()

    def join(self, trainer: ProcessRole, server: int) -> None:
        """Register a trainer.

        The connection stays open, and its end shows that the trainer is gone.
        """
        own = self.role
        if (trainer.trainers, len(trainer.servers), server) != (
            (own.trainers, len(own.servers), own.index)
        ):
            raise ArgumentError(
                f"Trainer {trainer.index} has come to {_describe_server(trainer, server)}, "
                f"but this is {_describe_server(own, own.index)}."
            )
        self._rendezvous.join(trainer.index)
        _connection.trainer = trainer.index

    def leave(self) -> None:
        _connection.is_leaving = True  # and not yet gone, or the server could end before it answers

    def open(self, spec: TableSpec) -> None:
        with self._lock:
            table = self.tables.setdefault(spec.name, Table(spec))
            if self._opened.get(spec.name, spec) != spec or table.spec.width != spec.width:
                raise ArgumentError(
                    f"The servers have {table.spec}, so they cannot have {spec} too. Give each "
                    "table a name of its own, the same on all trainers."
                )
            table.spec = self._opened[spec.name] = spec

    def on_table(self, name: str, method: str, *arguments: Any) -> Any:
        return getattr(self.tables[name], method)(*arguments)

    def pull_together(self, call: TrainerCall, name: str, ids: Tensor, seen: Tensor) -> Tensor:
        """Join all trainers' lookups into one, so that an id is admitted when one process would
        admit it.
        """

        def combine(offers: dict[int, ByIds]) -> dict[int, Tensor]:
            ids, places = distinct(torch.cat([each.ids for each in offers.values()]))
            events = torch.cat([each.rows for each in offers.values()])
            seen = add_rows(events.new_zeros(len(ids), 2), places, events)
            rows = self.tables[name].pull(ids, seen)[places]
            return dict(zip(offers, rows.split([len(x.ids) for x in offers.values()]), strict=True))

        return self._rendezvous.arrive(*call, ByIds(ids, seen), combine)[call[0]]  # type: ignore[no-any-return]

    def average(
        self,
        call: TrainerCall,
        weight: float,
        blocks: Mapping[str, Tensor],
        tables: Mapping[str, GradientTerms],
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Return the blocks' mean gradients, and the squared norms of the tables', which
        stay here.
        """

        def combine(offers: dict[int, Any]) -> Any:
            weights, blocks, tables = zip(*offers.values(), strict=True)
            shares = [each and each / sum(weights) for each in weights]
            means = {k: _mean(x) for k, x in _by_name(shares, blocks).items()}
            return means, {k: self._keep_mean(k, x) for k, x in _by_name(shares, tables).items()}

        return self._rendezvous.arrive(*call, (weight, blocks, tables), combine)  # type: ignore[no-any-return]

    def apply(self, trainer: int, name: str, rule: RowUpdateRule) -> None:
        """Step a table by its mean gradient. Every trainer asks, and only the first one counts.

        The lock keeps the others waiting until the step is done.
        """
        with self._lock:
            steps = self._steps_asked[name]
            is_first = steps[trainer] == max(steps.values(), default=0)
            steps[trainer] += 1
            if is_first and (gradient := self._averaged.get(name)):
                self.tables[name].update(gradient, rule)

    def mean_gradient(self, name: str) -> ByIds | None:
        return self._averaged.get(name)

    def exchange_blocks(self, values: Mapping[str, Tensor], are_changes: bool) -> dict[str, Tensor]:
        """Add the changes to those blocks and return the sums, or replace the blocks by
        the values.
        """
        with self._lock:
            if are_changes:  # not in place: earlier values may still be on their way
                values = {name: self._blocks[name] + change for name, change in values.items()}
            self._blocks |= values
        return dict(values) if are_changes else {}

    def gather(self, call: TrainerCall, offer: Any, is_barrier: bool) -> dict[int, Any]:
        return self._rendezvous.arrive(*call, offer, dict, is_barrier)  # type: ignore[no-any-return]

    def stall(self, seconds: float) -> str | None:
        return self._rendezvous.stall(seconds)

    def claim(self, what: str, version: LoadVersion) -> bool:
        return self._rendezvous.claim(what, version)

    def release(self, what: str) -> None:
        self._rendezvous.release(what)

    def shrink(self, call: TrainerCall, name: str | None, by: Shrink) -> int:
        """Shrink one table, or all."""

        def combine(_: object) -> int:
            chosen = list(self.tables) if name is None else [name]
            return sum(self.tables[each].shrink(by) for each in chosen)

        return self._rendezvous.arrive(*call, None, combine, is_barrier=True)  # type: ignore[no-any-return]

    def loaded_among(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: self.loaded[name].fetch() for name in names if name in self.loaded}

    def _keep_mean(self, name: str, terms: Sequence[tuple[float, GradientTerms]]) -> float:
        """Add a mean to what is left of the last one, as gradients accumulate, and return its
        squared norm.
        """
        self._steps_asked[name].clear()
        earlier = terms[0][1].averaged, self._averaged.pop(name, None)
        weighted = [earlier, *((share, each.rows) for share, each in terms)]
        if not (parts := [ByIds(x.ids, x.rows * share) for share, x in weighted if share and x]):
            return 0.0
        mean = self._averaged[name] = summed(parts)
        return float(mean.rows.norm()) ** 2

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        _connection.service, _connection.trainer, _connection.is_leaving = self, None, False
        yield
        if (trainer := _connection.trainer) is not None:
            (self._rendezvous.leave if _connection.is_leaving else self._rendezvous.hang_up)(
                trainer
            )


def _describe_server(role: ProcessRole, index: int) -> str:
    return f"server {index} of {len(role.servers)}, for {counted(role.trainers, 'trainer')}"


def _by_name(shares: Sequence[float], offers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Group the trainers' values by name, each with its trainer's weight."""
    found = defaultdict(list)
    for share, own in zip(shares, offers, strict=True):
        for name, value in own.items():
            found[name].append((share, value))
    return found


def _mean(terms: Sequence[tuple[float, Tensor]]) -> Tensor:
    """Return the weighted sum.

    Dense tensors come first, since a dense one cannot be added to a sparse one.
    """
    scaled = (x * share if share else torch.zeros_like(x) for share, x in terms)  # it may be NaN
    return functools.reduce(torch.add, sorted(scaled, key=lambda each: each.is_sparse))
