"""`DistributeTranspiler`: makes a program one of a job's data-parallel trainers."""

import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.base.errors import ArgumentError, UsageError, unknown_name
from oarlock.comm import collectives, world
from oarlock.layers.training.backward import parameter_gradients
from oarlock.program.program import Message, is_item
from oarlock.program.static.block import Block, Phase
from oarlock.program.static.building import NOW, checked_program, program_guard
from oarlock.program.static.program import ROWS, StaticProgram
from oarlock.program.static.record import record

_COLLECTIVE_MODES = ("nccl2", "collective")


@dataclass(slots=True)
class DistributeTranspilerConfig:
    """Set `mode` to `"nccl2"` or `"collective"`.

    The fields after `collective_mode` change nothing.
    """

    mode: str = "pserver"
    collective_mode: str | None = None
    slice_var_up: bool = True
    min_block_size: int = 8192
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
    """Each rank feeds its own share of the batch, and the gradients are averaged by rows."""

    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self.config = config or DistributeTranspilerConfig()
        self._program: StaticProgram | None = None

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
        """Call it after `minimize`.

        It changes both programs. `trainers` is their endpoints, or a count.
        """
        if self.config.mode not in _COLLECTIVE_MODES:
            raise ArgumentError(
                f"There are no parameter servers. Set config.mode to one of {_COLLECTIVE_MODES}."
            )
        if (mode := self.config.collective_mode) not in (None, "grad_allreduce"):
            raise unknown_name("collective_mode", str(mode), ["grad_allreduce"])
        listed = trainers.replace(",", " ").split() if isinstance(trainers, str) else trainers
        size = listed if isinstance(listed, int) else len(listed)
        if not 0 <= trainer_id < size:
            raise ArgumentError(f"trainer_id is {trainer_id}, but there are {size} trainers.")
        block = checked_program(program or NOW.main).global_block()
        if any("message" in each.meta for each in block.body.graph.nodes):
            raise UsageError("This program has been transpiled already.")
        if not parameter_gradients(block):
            raise UsageError("The program has no gradients to average. Call minimize first.")
        for node in parameter_gradients(block):
            _average_after(block, node, size)
        with program_guard(startup := startup_program or NOW.startup):
            arguments = {"tensors": startup.all_parameters(), "rank": trainer_id, "size": size}
            record(c_broadcast, (), arguments, [], effect=True)
        self._program = block.program

    def get_trainer_program(self, wait_port: bool = True) -> StaticProgram:
        """The program that `transpile` has changed."""
        if self._program is None:
            raise UsageError("Call transpile first.")
        return self._program


def c_broadcast(tensors: list[Tensor], rank: int, size: int) -> None:
    group = world.init_parallel_env()
    if (group.rank, group.nranks) != (rank, size):
        raise ArgumentError(
            f"It was transpiled for trainer {rank} of {size}, but this is rank {group.rank} of "
            f"{group.nranks}. Start it with oarlock run --nproc_per_node {size}."
        )
    for each in tensors:
        collectives.broadcast(each, 0)


def c_allreduce_mean(gradients: list[Tensor], rows: int) -> list[Tensor]:
    """One collective for all dense ones, whose last element counts the rows."""
    world.init_parallel_env()
    dense = [each for each in gradients if not each.is_sparse]
    one = gradients[0].new_ones(1, dtype=torch.float32, layout=torch.strided)
    flat = torch.cat([*(each.reshape(-1) for each in dense), one])
    collectives.all_reduce(flat.mul_(rows) if rows else flat.zero_())  # the mean of no rows is NaN
    *pieces, total = flat.split([*(each.numel() for each in dense), 1])
    flat[:-1].div_(total.clamp_(min=1))

    def averaged(gradient: Tensor) -> Any:
        if not gradient.is_sparse:
            return pieces.pop(0).view(gradient.shape).to(gradient.dtype)
        collectives.all_reduce(share := (gradient * (rows / total[0])).coalesce())
        return share

    return [*map(averaged, gradients)]


def _average_after(block: Block, node: fx.Node, size: int) -> None:
    gradients, rows = sorted(filter(is_item, node.users)), block.read(ROWS)
    node.prepend(rows)
    types = [each.meta["type"] for each in gradients]
    message = Message("all_reduce", tuple(range(size)), sum(each.nbytes for each in types))
    meta = {key: node.meta[key] for key in ("site", "layer", "phase", "backward")}
    meta |= {"op": c_allreduce_mean.__name__, "type": types, "message": message}
    with block.body.graph.inserting_before(gradients[-1].next):
        mean = block.add(c_allreduce_mean, (), {"gradients": gradients, "rows": rows}, **meta)
        for index, old in enumerate(gradients):
            new = block.add(
                operator.getitem, (mean, index), {}, **old.meta | {"phase": Phase.BACKWARD}
            )
            old.replace_all_uses_with(new, lambda user: user is not mean)
            block.values |= {name: new for name, each in block.values.items() if each is old}


def memory_optimize(input_program: StaticProgram, *args: Any, **kwargs: Any) -> None:
    """Only warns, as in Paddle."""
    warnings.warn("A run frees each value after its last use anyway.", DeprecationWarning, 2)


release_memory = memory_optimize
