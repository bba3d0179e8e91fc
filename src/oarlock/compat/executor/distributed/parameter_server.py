"""This module makes a program one of the trainers of a job with parameter servers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.base import environment
from oarlock.base.errors import UsageError
from oarlock.compat.executor.distributed.collective import checked_gradients, exchange_after
from oarlock.compat.graph.block import Block
from oarlock.compat.graph.building import program_guard
from oarlock.compat.graph.metadata import Phase, static_meta
from oarlock.compat.graph.program import SCOPE, StaticProgram, held_in, store
from oarlock.compat.graph.record import record
from oarlock.compat.graph.scope import Scope
from oarlock.compat.graph.tracer import marking
from oarlock.compat.graph.variable import Parameter
from oarlock.compat.layers.tables import OpenTable, table_of
from oarlock.graph.program import nodes_in
from oarlock.sparse.servers import blocks, connection
from oarlock.sparse.servers.connection import Servers, SyncMode
from oarlock.sparse.servers.replica import TrainerReplica
from oarlock.sparse.servers.role import ProcessRole
from oarlock.sparse.servers.service import Service


class Deployment:
    """A deployment holds what a program's trainers and servers agree on. Its operators share it."""

    def __init__(
        self, program: StaticProgram, mode: SyncMode, servers: Sequence[Any], **slicing: Any
    ) -> None:
        block, self.mode = program.global_block(), mode
        self._replica: ProgramReplica | None = None
        nodes = checked_gradients(block)
        trained = [block.var(name) for node in nodes for name in _sources(node)]
        self.trained = {x.name: x for x in trained if table_of(x) is None}
        shapes = {name: each.shape for name, each in self.trained.items()}
        self.blocks = blocks.blocks_of(shapes, servers, **slicing)
        self.state = _stepped_in(block)
        self._rewrite(block, nodes)

    @staticmethod
    def of(program: StaticProgram) -> "Deployment | None":
        found: Any = (
            x.kwargs["deployment"] for x in program.graph.nodes if x.target is join_servers
        )
        return next(found, None)

    def replica_in(self, scope: Scope) -> "ProgramReplica":
        """Return this trainer's replica. The first call waits for the other trainers."""
        if self._replica is None:
            if (servers := connection.current()) is None:
                raise UsageError("This is a server. Only trainers run the main program.")
            (replica := ProgramReplica(self, scope, servers)).begin()
            self._replica = replica
        self._replica.scope = scope
        return self._replica

    def _rewrite(self, block: Block, gradients: Sequence[fx.Node]) -> None:
        first, scope = next(iter(block.body.graph.nodes)), block.read(SCOPE)
        with program_guard(block.program), marking(phase=Phase.BACKWARD):
            arguments = {"deployment": self, "scope": block.var(SCOPE)}
            replica = record(join_servers, (), arguments, None, effect=True)
            if self.mode.is_async:
                with marking(phase=Phase.OPTIMIZE):
                    record(exchange_changes, (), {"replica": replica}, [], effect=True)
        if first is not scope:
            first.prepend(scope)
        scope.append(joined := block.read(replica.name))
        for node in () if self.mode.is_async else gradients:
            names = _sources(node)
            opened = {name: table_of(block.var(name)) for name in names}
            tables = {name: block.read(x.name) for name, x in opened.items() if x is not None}
            exchange_after(
                block, node, average_on_servers, replica=joined, names=names, tables=tables
            )


class ProgramReplica(TrainerReplica):
    def __init__(self, deployment: Deployment, scope: Scope, servers: Servers) -> None:
        super().__init__(servers, deployment.mode, deployment.blocks)
        self.scope, self._deployment = scope, deployment
        if servers.role.index == 0:
            self.adopt(servers.one(0, "loaded_among", deployment.state))

    def parameters(self) -> dict[str, Tensor]:
        return {name: held_in(self.scope, name).whole() for name in self._deployment.trained}

    def state(self) -> Any:
        return {name: held_in(self.scope, name).whole().cpu() for name in self._deployment.state}

    def adopt(self, state: Mapping[str, Tensor]) -> None:
        for name, value in state.items():
            store(self.scope, name, value)


def take_role(role: ProcessRole) -> None:
    if not environment.is_server():
        connection.assume(role)


def listen_and_serv(role: ProcessRole) -> None:
    Service(role).serve()


def join_servers(deployment: Deployment, scope: Scope) -> ProgramReplica:
    (replica := deployment.replica_in(scope)).notice_loads()
    return replica


def average_on_servers(
    gradients: list[Tensor],
    rows: int,
    replica: ProgramReplica,
    names: Sequence[str],
    tables: Mapping[str, OpenTable],
) -> list[Tensor]:
    if not replica.is_in_step:
        return gradients
    own = dict(zip(names, gradients, strict=True))
    sparse = {x.client.opened_name(): (x.gradient, own[name]) for name, x in tables.items()}
    means = replica.averaged(own, sparse, rows) | {name: own[name] for name in tables}
    return [means[k].to(x.device) if k in means else torch.zeros_like(x) for k, x in own.items()]


def exchange_changes(replica: ProgramReplica) -> None:
    replica.stepped()


def _sources(backward: fx.Node) -> list[str]:
    return [static_meta(each).name for each in nodes_in(backward.kwargs["sources"])]


def _stepped_in(block: Block) -> list[str]:
    """Return the names of the parameters and the optimizer's state, without any metric's counts."""
    late = (Phase.OPTIMIZE, Phase.SCHEDULE)
    return [
        name
        for name, node in block.body.inputs.items()
        if isinstance(variable := block.var(name), Parameter)
        or (variable.persistable and any(static_meta(each).phase in late for each in node.users))
    ]
