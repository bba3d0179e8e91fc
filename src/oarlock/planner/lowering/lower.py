"""Every parallel config becomes a sharded program here, whether or not it has a pipeline."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from oarlock.graph.analysis.layers import parameters_read
from oarlock.graph.program import (
    InputRole,
    Program,
    RunsOn,
    Value,
    meta_of,
    role_of,
    runs_on,
    type_of,
)
from oarlock.planner.config import AxisKind, ParallelConfig
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.lowering import zero
from oarlock.planner.lowering.data_parallel import shard_batch
from oarlock.planner.lowering.mixed_precision import GradientPaths, apply_precision
from oarlock.planner.lowering.problem import Axes, ShardingProblem
from oarlock.planner.workload import Workload
from oarlock.spmd.partition import partition
from oarlock.spmd.passes import optimize
from oarlock.spmd.placement import MeshCoordinate, Placements
from oarlock.spmd.sharding import ParameterSharding, ProgramSharding
from oarlock.spmd.use_def import UseDefGraph, type_of_value

if TYPE_CHECKING:
    from oarlock.planner.search.solver import AxisSolver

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
        """Partition the step for the rank that holds the most, with the layers of all stages."""
        problem, first = self.problem, MeshCoordinate.first(self.problem.mesh)
        program = partition(problem.use_def, self.sharding, first, problem.device)
        return optimize(program, self.overlaps, self.keeps_buffers)


class Lowering:
    """A lowering turns the configs of one workload into sharded programs.

    Configs that differ only in their stages, schedule, ZeRO stage or recomputation share one
    solution, so the solver runs once for all of them.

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
        self._solutions: dict[Hashable, Axes] = {}
        self._latest_solver: tuple[Hashable, AxisSolver] | None = None

    def problem(self, config: ParallelConfig) -> ShardingProblem:
        workload, use_def = self._workload, self._workload.step_for(config)
        arriving = {} if config.is_pipelined else self._arriving.get(config.mesh, {})
        annotated = {use_def.program.inputs[key].name: each for key, each in arriving.items()}
        annotated |= workload.annotated(use_def, config.mesh)
        given = use_def, workload.device, workload.optimizer, config.mesh, annotated, self._fixed
        return ShardingProblem(*given, workload.unshardable, fuses=workload.fuses)

    def lower(
        self,
        config: ParallelConfig,
        hardware: Hardware,
        deadline: float,
        is_tight: bool = False,
        memory_price: float = 0,
    ) -> LoweredStep:
        """Shard the step as the config says.

        Args:
            deadline: The solver gives up at this time, and its axis stays as it started.
            is_tight: Save memory at the expense of time, with small buckets and no overlap.
            memory_price: The solver counts each byte as so many seconds.
        """
        problem = self.problem(config)
        solved = self._solve(replace(config, recompute="none"), hardware, deadline, memory_price)
        # An operator that is computed again is sharded as it was the first time.
        names = {x.name: meta_of(x).recomputes or "" for x in problem.use_def.nodes}
        axes = [{x: each.get(x) or each[first] for x, first in names.items()} for each in solved]
        if config.data_axis is not None and config.kinds[config.data_axis] is AxisKind.DATA:
            zero.apply_zero(config, problem, axes)
        # Under a tight limit no measurement counts, so a limit that was enough once is again.
        bucket_bytes = _tight_bucket(problem) if is_tight else hardware.bucket_bytes(config.mesh)
        keeps_weights = zero.keeps_gathered_weights(config)
        sharding = ProgramSharding(config.mesh, axes, bucket_bytes, is_tight, keeps_weights)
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
        zero.place_gradient_sums(config, problem, axes)
        overlaps = hardware.overlaps and not sharding.regather
        sharding = replace(sharding, axes=axes)
        return LoweredStep(self._workload, config, problem, sharding, paths, overlaps)

    def _solve(
        self, config: ParallelConfig, hardware: Hardware, deadline: float, price: float
    ) -> Axes:
        """Shard the batch along the data axes, and then solve the other axes, the last first."""
        kinds = {axis: x for axis, x in enumerate(config.kinds) if config.mesh[axis] > 1}
        solved = [axis for axis, kind in reversed(kinds.items()) if kind is not AxisKind.DATA]
        step = config.is_pipelined, config.micro_batches
        key = step, config.mesh, config.kinds, config.zero * (config.data_axis in solved)
        if (key, price) in self._solutions:
            return self._solutions[key, price]
        problem = self.problem(config)
        axes = problem.replicated()
        for axis, kind in kinds.items():
            # Of several solved axes, each is solved beside data parallelism on those still to come.
            if kind is AxisKind.DATA or len(solved) > 1:
                axes[axis] = shard_batch(problem, axis, axes)
        for axis in solved:
            from oarlock.planner.search import solver  # late: SciPy takes half a second to load

            is_first = axis == solved[0]  # its integer program is the same at every price
            if is_first and self._latest_solver and self._latest_solver[0] == key:
                current = self._latest_solver[1]
            else:
                costs = CostModel(hardware, self._weighted(problem, config.micro_batches))
                current = solver.AxisSolver(costs, config, axis, [*axes])
                self._latest_solver = (key, current) if is_first else self._latest_solver
            axes[axis] = current.solve(price, deadline) or axes[axis]
        self._solutions[key, price] = axes
        return axes

    def _weighted(self, problem: ShardingProblem, micro_batches: int) -> ShardingProblem:
        """Tell the solver how often each node runs, and which layers represent many."""
        workload, use_def, times = self._workload, problem.use_def, dict[str, float]()
        for node in use_def.ops:
            repeats = workload.repeats[workload.layers.index_of(node)]
            times[node.name] = repeats / (1 if runs_on(node) is RunsOn.EVERY else micro_batches)
            for key in parameters_read(node):
                times.setdefault(use_def.program.inputs[key].name, repeats / micro_batches)
        tied = _layer_boundaries(workload, use_def) if workload.represented else ()
        return replace(problem, times=times, tied=tied)


def _tight_bucket(problem: ShardingProblem) -> int:
    weights = (x for x in problem.use_def.inputs if role_of(x) is InputRole.PARAMETER)
    return min(sum(type_of(each).nbytes for each in weights) // 32 + 1, _LARGEST_TIGHT_BUCKET)


def _layer_boundaries(workload: Workload, use_def: UseDefGraph) -> list[tuple[Value, Value]]:
    """Pair a layer's inputs with its outputs, if it represents many that follow each other."""
    layer_of = {node: workload.layers.index_of(node) for node in use_def.ops}
    inputs: dict[Any, list[Value]] = defaultdict(list)
    outputs: dict[Any, list[Value]] = defaultdict(list)
    for value, uses in use_def.uses.items():
        if (producer := layer_of.get(value[0])) is not None:
            backward = meta_of(value[0]).backward
            readers = {layer_of.get(x.node) for x in uses if meta_of(x.node).backward == backward}
            if (following := producer + (-1 if backward else 1)) in readers:
                inputs[following, backward, type_of_value(value)].append(value)
                outputs[producer, backward, type_of_value(value)].append(value)
    return [
        pair
        for boundary, values in inputs.items()
        if workload.repeats[boundary[0]] > 1
        for pair in zip(values, outputs[boundary], strict=False)
    ]
