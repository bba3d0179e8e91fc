"""`DistributeTranspiler` makes a program one of a job's trainers, and writes the servers'
programs.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.base.errors import ArgumentError, UsageError, unknown_name
from oarlock.base.words import printable
from oarlock.compat.executor.distributed.collective import average_over_ranks
from oarlock.compat.executor.distributed.parameter_server import (
    Deployment,
    listen_and_serv,
    take_role,
)
from oarlock.compat.graph.building import CURRENT, checked_program, program_guard
from oarlock.compat.graph.program import StaticProgram
from oarlock.compat.graph.record import record
from oarlock.compat.graph.variable import Variable
from oarlock.graph.program import TensorType
from oarlock.sparse.servers import blocks
from oarlock.sparse.servers.connection import SyncMode
from oarlock.sparse.servers.role import ProcessRole, endpoints, index_among

_MODES = ("pserver", "nccl2", "collective")


@dataclass(slots=True)
class DistributeTranspilerConfig:
    """These are a transpiler's settings. `mode` is `"pserver"`, `"nccl2"` or `"collective"`.

    With servers, a parameter is split into blocks of at least `min_block_size` elements, which
    `split_method` assigns. `sync_mode` and the two `geo_sgd` fields choose how trainers step.
    `wait_port` and the last three fields change nothing.
    """

    mode: str = "pserver"
    collective_mode: str | None = None
    slice_var_up: bool = True
    min_block_size: int = blocks.MIN_BLOCK_SIZE
    split_method: Any = None
    sync_mode: bool = True
    wait_port: bool = True
    print_log: bool = False
    enable_dc_asgd: bool = False
    geo_sgd_mode: bool = False
    geo_sgd_need_push_nums: int = 100
    runtime_split_send_recv: bool = False
    nccl_comm_num: int = 1
    use_hierarchical_allreduce: bool = False
    hierarchical_allreduce_inter_nranks: int = 0


class DistributeTranspiler:
    """A transpiler makes a program train with other processes, each of which feeds its own batches.

    Synchronous trainers average their gradients, weighted by batch size.
    """

    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self.config = config or DistributeTranspilerConfig()
        self._program: StaticProgram | None = None
        self._served: tuple[ProcessRole, Deployment] | None = None

    def transpile(
        self,
        trainer_id: int,
        program: StaticProgram | None = None,
        pservers: str = "127.0.0.1:6174",
        trainers: int | str | Sequence[str] = 1,
        sync_mode: bool = True,
        startup_program: StaticProgram | None = None,
        current_endpoint: str = "127.0.0.1:6174",
    ) -> None:
        """Rewrite the program. Call this after `minimize`, in every process.

        It changes both programs. `trainers` is their endpoints, or a count.
        """
        if self.config.mode not in _MODES:
            raise unknown_name("mode", str(self.config.mode), _MODES)
        if (mode := self.config.collective_mode) not in (None, "grad_allreduce"):
            raise unknown_name("collective_mode", str(mode), ["grad_allreduce"])
        listed = trainers.replace(",", " ").split() if isinstance(trainers, str) else trainers
        size = listed if isinstance(listed, int) else len(listed)
        if not 0 <= trainer_id < size:
            raise ArgumentError(f"trainer_id is {trainer_id}, but there are {size} trainers.")
        main, startup = checked_program(program or CURRENT.main), startup_program or CURRENT.startup
        if self.config.mode == "pserver":
            role = ProcessRole(endpoints(pservers, "pservers"), size, False, trainer_id)
            self._served = role, self._deploy(main, role, sync_mode, pservers)
            with program_guard(startup):
                record(take_role, (), {"role": role}, [], effect=True)
        else:
            average_over_ranks(main, startup, trainer_id, size)
        self._program = main

    def get_trainer_program(self, wait_port: bool = True) -> StaticProgram:
        """Return the program that `transpile` has changed.

        With servers, end with `Executor.close`.
        """
        if self._program is None:
            raise UsageError("Call transpile first.")
        return self._program

    def get_pserver_program(self, endpoint: str) -> StaticProgram:
        """Return a program that serves until all trainers have ended.

        Its variables are its blocks.
        """
        if self._served is None:
            raise UsageError('Call transpile first, with config.mode = "pserver".')
        (trainer, deployment), program = self._served, StaticProgram()
        index, root = index_among(trainer.servers, endpoint, "The endpoint"), program.global_block()
        for block in (each for each in deployment.blocks if each.server == index):
            shape, dtype = (whole := deployment.trained[block.parameter]).shape, whole.dtype
            shape = shape if block.rows is None else (len(block.rows), *shape[1:])
            root.declare(Variable(root, block.name, TensorType(shape, dtype)))
        with program_guard(program):
            role = ProcessRole(trainer.servers, trainer.trainers, True, index)
            record(listen_and_serv, (), {"role": role}, [], effect=True)
        return program

    def get_startup_program(
        self, endpoint: str, pserver_program: Any = None, startup_program: Any = None
    ) -> StaticProgram:
        """Return an empty program, because a server gets its first values from trainer 0."""
        self.get_pserver_program(endpoint)
        return StaticProgram()

    def get_pserver_programs(self, endpoint: str) -> tuple[StaticProgram, StaticProgram]:
        """Return that server's main program and its startup program."""
        return self.get_pserver_program(endpoint), self.get_startup_program(endpoint)

    def _deploy(
        self, program: StaticProgram, role: ProcessRole, is_sync: bool, pservers: str
    ) -> Deployment:
        config, mode = self.config, _mode_of(self.config, is_sync)
        if not role.servers or config.min_block_size < 1:
            raise ArgumentError("It takes a server in pservers, and a min_block_size from 1 up.")
        names = pservers.replace(",", " ").split() if isinstance(pservers, str) else list(pservers)
        deployment = Deployment(
            program,
            mode,
            names,
            split_method=config.split_method or blocks.RoundRobin,
            min_block_size=config.min_block_size if config.slice_var_up else math.inf,
        )
        for each in deployment.blocks if config.print_log else ():
            print(printable(f"{each.name} is on {names[each.server]}"))
        return deployment


def _mode_of(config: DistributeTranspilerConfig, is_sync: bool) -> SyncMode:
    is_sync = is_sync and config.sync_mode and not config.geo_sgd_mode
    if config.enable_dc_asgd:
        raise ArgumentError("There is no delay compensation (enable_dc_asgd). Try geo_sgd_mode.")
    if config.runtime_split_send_recv and is_sync:
        raise ArgumentError("runtime_split_send_recv is for sync_mode=False.")
    if config.geo_sgd_mode and config.geo_sgd_need_push_nums < 1:
        raise ArgumentError("geo_sgd_need_push_nums is a number of steps, from 1 up.")
    return SyncMode(not is_sync, config.geo_sgd_need_push_nums * config.geo_sgd_mode)


def memory_optimize(input_program: StaticProgram, *args: Any, **kwargs: Any) -> None:
    """Warn that this function is deprecated, and do nothing else, as in Paddle."""
    warnings.warn("A run frees each value after its last use anyway.", DeprecationWarning, 2)


release_memory = memory_optimize
