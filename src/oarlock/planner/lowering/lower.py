"""Every parallel config becomes a sharded program here, whether or not it has a pipeline."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from oarlock.graph.program import (
    InputRole,
    Program,
    meta_of,
    role_of,
    type_of,
)
from oarlock.planner.config import DATA, ParallelConfig
from oarlock.planner.hardware import Hardware
from oarlock.planner.lowering import zero
from oarlock.planner.lowering.embeddings import look_up_by_columns
from oarlock.planner.lowering.fused_dropout import shard_dropout_alike
from oarlock.planner.lowering.mixed_precision import GradientPaths, apply_precision
from oarlock.planner.lowering.problem import Axes, ShardingProblem
from oarlock.planner.lowering.workload import Workload
from oarlock.spmd.partition import partition
from oarlock.spmd.passes import optimize
from oarlock.spmd.pipeline.stages import Chunks, stage_of_program
from oarlock.spmd.placement import MeshCoordinate, Placements
from oarlock.spmd.sharding import ParameterSharding, ProgramSharding

_LARGEST_TIGHT_BUCKET = 2**22


@dataclass(frozen=True, eq=False)
class LoweredStep:
    """This is a config with a strategy for every operator, and the settings of the passes."""

    workload: Workload
    config: ParallelConfig
    problem: ShardingProblem
    sharding: ProgramSharding
    gradient_paths: GradientPaths
    #: Collectives run in the background, which keeps their memory in use for longer.
    overlaps: bool

    @property
    def keeps_buffers(self) -> bool:
        """Tell whether the memory of large gradients is reused from one step to the next."""
        problem = self.problem
        is_safe = not (self.sharding.regather or problem.optimizer.accumulates)
        return problem.device.type == "cpu" and is_safe

    @functools.cached_property
    def program(self) -> Program:
        """Partition the step for the rank that holds the most."""
        problem, first = self.problem, MeshCoordinate.first(self.problem.mesh)
        program = partition(problem.use_def, self.sharding, first, problem.device)
        is_tight = self.sharding.regather
        return optimize(program, self.overlaps, self.keeps_buffers, problem.fusion, is_tight)

    def of_stage(self, chunks: Chunks, owners: Mapping[str, int], stage: int) -> "LoweredStep":
        """Return one stage's part of the step, given the stage of each parameter."""
        whole = self.problem.use_def, self.sharding
        use_def, sharding = stage_of_program(*whole, chunks, owners, stage)
        problem, paths = replace(self.problem, use_def=use_def), GradientPaths(use_def)
        return replace(self, problem=problem, sharding=sharding, gradient_paths=paths)


class Lowering:
    """A lowering turns the configs of one workload into sharded programs.

    Args:
        fixed: By key, where an earlier plan has put the parameters.
        arriving: For the shape of a mesh, the placements in which the batch's tensors arrive.
    """

    def __init__(
        self,
        workload: Workload,
        fixed: Mapping[str, ParameterSharding],
        arriving: Mapping[tuple[int, ...], Mapping[str, Placements]],
    ) -> None:
        self._workload, self._fixed, self._arriving = workload, fixed, arriving

    def problem(self, config: ParallelConfig) -> ShardingProblem:
        workload, use_def = self._workload, self._workload.step_for(config)
        arriving = {} if config.is_pipelined else self._arriving.get(config.mesh, {})
        annotated = {use_def.program.inputs[key].name: each for key, each in arriving.items()}
        annotated |= workload.annotated(use_def, config.mesh)
        given = use_def, workload.device, workload.optimizer, config.mesh, annotated, self._fixed
        return ShardingProblem(*given, workload.unshardable, fusion=workload.fusion)

    def lower(
        self, config: ParallelConfig, solved: Axes, hardware: Hardware, regather: bool = False
    ) -> LoweredStep:
        """Shard the step as the config says, given its strategies without ZeRO and recomputation.

        `regather` saves memory at the expense of time, with small buckets and little overlap.
        """
        problem = self.problem(config)
        # An operator that is computed again is sharded as it was the first time.
        names = {x.name: meta_of(x).recomputes or "" for x in problem.use_def.nodes}
        axes = [{x: each.get(x) or each[first] for x, first in names.items()} for each in solved]
        if config.data_axis is not None and config.kinds[config.data_axis] == DATA:
            zero.apply_zero(config, problem, axes)
            if config.zero == 3:
                look_up_by_columns(problem, config.data_axis, axes)
        # Under a tight limit no measurement counts, so a limit that was enough once is again.
        bucket_bytes = _tight_bucket(problem) if regather else hardware.bucket_bytes(config.mesh)
        keeps_weights = zero.keeps_gathered_weights(config)
        sharding = ProgramSharding(config.mesh, axes, bucket_bytes, regather, keeps_weights)
        return self.finish(config, problem, sharding, hardware)

    def finish(
        self,
        config: ParallelConfig,
        problem: ShardingProblem,
        sharding: ProgramSharding,
        hardware: Hardware,
    ) -> LoweredStep:
        """Apply the rules that hold for every plan, however its strategies were found."""
        axes, paths = [dict(each) for each in sharding.axes], GradientPaths(problem.use_def)
        apply_precision(problem.use_def, paths, axes)
        shard_dropout_alike(problem.use_def, axes)
        zero.place_gradient_sums(config, problem, axes)
        sharding = replace(sharding, axes=axes)
        return LoweredStep(self._workload, config, problem, sharding, paths, hardware.overlaps)


def _tight_bucket(problem: ShardingProblem) -> int:
    weights = (x for x in problem.use_def.inputs if role_of(x) is InputRole.PARAMETER)
    return min(sum(type_of(each).nbytes for each in weights) // 32 + 1, _LARGEST_TIGHT_BUCKET)
