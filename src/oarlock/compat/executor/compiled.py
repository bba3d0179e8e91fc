"""This module has `CompiledProgram` and its settings."""

import copy
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from oarlock.base.errors import ArgumentError, UsageError
from oarlock.base.places import Place, cpu_places, cuda_places, to_device
from oarlock.compat.graph.building import checked_program
from oarlock.compat.graph.program import StaticProgram


@dataclass(slots=True)
class BuildStrategy:
    """Of these settings `gradient_scale_strategy` takes effect, and `sync_batch_norm` is refused.

    The rest change no result.
    """

    GradientScaleStrategy = enum.Enum("GradientScaleStrategy", "CoeffNumDevice One Customized")
    ReduceStrategy = enum.Enum("ReduceStrategy", "AllReduce Reduce")

    gradient_scale_strategy: Any = GradientScaleStrategy.CoeffNumDevice
    sync_batch_norm: bool = False
    reduce_strategy: Any = ReduceStrategy.AllReduce
    debug_graphviz_path: str = ""
    enable_addto: bool = False
    enable_auto_fusion: bool = False
    enable_inplace: bool = True
    enable_sequential_execution: bool = False
    fuse_all_optimizer_ops: bool = False
    fuse_all_reduce_ops: bool = False
    fuse_bn_act_ops: bool = False
    fuse_bn_add_act_ops: bool = False
    fuse_broadcast_ops: bool = False
    fuse_elewise_add_act_ops: bool = False
    fuse_relu_depthwise_conv: bool = False
    memory_optimize: bool | None = None
    remove_unnecessary_lock: bool = True
    num_trainers: int = 1
    trainer_id: int = 0


@dataclass(slots=True)
class ExecutionStrategy:
    """These settings are accepted for Paddle's scripts. None of them can change a result."""

    allow_op_delay: bool = False
    num_iteration_per_drop_scope: int = 100
    num_iteration_per_run: int = 1
    num_threads: int = 0
    use_cuda: bool = False
    use_experimental_executor: bool = False
    use_thread_barrier: bool = False


class CompiledProgram:
    """This wrapper is accepted wherever a program is.

    An executor prepares any program only once.
    """

    def __init__(
        self, program_or_graph: StaticProgram, build_strategy: BuildStrategy | None = None
    ) -> None:
        self.program, self.is_data_parallel = checked_program(program_or_graph), False
        self._strategy = build_strategy or BuildStrategy()
        self._places: Sequence[Place | str] | None = None

    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        share_vars_from: Any = None,
        places: Sequence[Place | str] | Place | None = None,
    ) -> Self:
        """Run a replica on each place, in this process: by default on all GPUs, or on `CPU_NUM`
        CPUs.

        A dict is split along the batch, and a list has a feed for each place. Gradients are
        averaged by rows. Fetches are joined along axis 0, so a loss has an entry for each place.
        """
        if self.is_data_parallel:
            raise UsageError("with_data_parallel has been called already.")
        if loss_name is not None:
            self.program.global_block().var(loss_name)
        self._strategy = build_strategy or self._strategy
        self._places = [places] if isinstance(places, Place | str) else places
        if (
            self._strategy.sync_batch_norm
            or self._strategy.gradient_scale_strategy.name == "Customized"
        ):
            raise ArgumentError(
                "Replicas can neither share batch norm's statistics, nor take a customized scale. "
                "to_static does the first, and scaling the loss the second."
            )
        self.is_data_parallel = True
        return self

    def over(self, program: StaticProgram) -> Self:
        """Return a wrapper of another program, with the same settings."""
        twin = copy.copy(self)
        twin.program = program
        return twin

    @property
    def averages(self) -> bool:
        """Return whether the replicas' gradients are averaged, and not summed."""
        return bool(self._strategy.gradient_scale_strategy.name != "One")

    def devices(self, executors: torch.device) -> list[torch.device]:
        """Return the device of each replica, given the executor's own."""
        if not self.is_data_parallel:
            return [executors]
        places = self._places or (cuda_places() if executors.type == "cuda" else cpu_places())
        return [torch.empty(0, device=to_device(each)).device for each in places]
