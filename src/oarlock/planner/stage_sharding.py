"""How a micro-batch's program is sharded within a stage: by rows on one axis, and by the solver."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from oarlock.graph.analysis.layers import parameters_read
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import RunsOn, Value, meta_of, runs_on
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.lowering.data_parallel import batch_cut
from oarlock.planner.lowering.problem import Problem
from oarlock.planner.plans import Recompute
from oarlock.planner.workload import Workload
from oarlock.spmd.placement import PARTIAL
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.sharding import ParameterSharding, ProgramSharding
from oarlock.spmd.use_def import UseDefGraph, type_of_value

#: Without a solution there is no plan, so the search's own time limit does not hold here.
_SECONDS_TO_SOLVE = 120


@dataclass(frozen=True)
class StageSharding:
    workload: Workload
    micro_batches: int
    problem: Problem
    axes: Sequence[Mapping[str, OperatorStrategy]]
    data_axis: int | None

    @staticmethod
    def solved(
        workload: Workload,
        hardware: Hardware,
        micro_batches: int,
        mesh: Sequence[int],
        data_axis: int | None,
        is_tensor_parallel: bool,
        settled: Mapping[str, ParameterSharding] | None = None,
    ) -> "StageSharding":
        use_def = workload.in_micro_batches(micro_batches)
        others = tuple(axis for axis, ranks in enumerate(mesh) if axis != data_axis and ranks > 1)
        problem = replace(
            workload.problem(use_def, mesh),
            settled=settled or {},
            tensor_axes=others * is_tensor_parallel,
            times=_times(workload, use_def, micro_batches),
            twins=_seams(workload, use_def),
        )
        axes = problem.replicated()
        if data_axis is not None and mesh[data_axis] > 1:
            axes[data_axis] = batch_cut(problem, data_axis, axes)
        for axis in others:
            from oarlock.planner.search.solver import (
                AxisSolver,  # late: SciPy takes half a second to load
            )

            solver = AxisSolver(CostModel(hardware, problem), axis, axes)
            axes[axis] = solver.solve(0, time.monotonic() + _SECONDS_TO_SOLVE) or axes[axis]
        return StageSharding(workload, micro_batches, problem, axes, data_axis)

    def recomputing(self, mode: Recompute) -> "StageSharding":
        """What is computed again is sharded as it was the first time."""
        use_def = self.workload.in_micro_batches(self.micro_batches, mode)
        axes = [
            {
                x.name: axis.get(x.name) or axis[meta_of(x).recomputes or x.name]
                for x in use_def.nodes
            }
            for axis in self.axes
        ]
        return replace(self, problem=replace(self.problem, use_def=use_def), axes=axes)

    def with_zero(self, level: int, ranks: int | None = None) -> "StageSharding":
        """From level 1 the weights are stored cut, and the levels differ in when they travel.

        Given `ranks` for the data axis, only the inputs' options hold.
        """
        axis, axes, problem = self.data_axis, [dict(each) for each in self.axes], self.problem
        use_def = problem.use_def
        if axis is not None and ranks:
            problem = replace(
                problem, mesh=(*problem.mesh[:axis], ranks, *problem.mesh[axis + 1 :])
            )
        if axis is not None and level:
            cutting = replace(problem, stage=3, zero_axes=(axis,))
            for node in use_def.inputs:
                axes[axis][node.name] = cutting.parameter_shardings(node, axis, axes, {})[0]
        for node in use_def.ops:
            if meta_of(node).is_working_copy:
                for each in axes:
                    stored = each[node.all_input_nodes[0].name].outputs
                    each[node.name] = OperatorStrategy(stored, stored)
        for node in use_def.inputs if reduces_early(level, self.micro_batches) else ():
            if total := sum_of_gradients(use_def, node):
                for index, each in enumerate(axes):
                    if index == axis or each[total.name].outputs != (PARTIAL,):
                        updated = each[node.name].inputs[:1]
                        each[total.name] = OperatorStrategy(updated, updated)
        return replace(self, problem=problem, axes=axes)

    def sharding(self, bucket_bytes: int, zero: int = 0) -> ProgramSharding:
        return ProgramSharding(self.problem.mesh, self.axes, bucket_bytes, keeps_weights=zero < 3)


def reduces_early(zero: int, micro_batches: int) -> bool:
    """Whether each micro-batch's gradients are reduced over the data axis, or only their sum."""
    return zero >= 2 or micro_batches == 1


def sum_of_gradients(use_def: UseDefGraph, parameter: fx.Node) -> fx.Node | None:
    """The operator that adds up its gradient, if that is all there is to it."""
    gradient = use_def.reads[parameter][0]
    return gradient[0] if gradient and gradient[0].target is pipeline_ops.accumulate else None


def _times(workload: Workload, use_def: UseDefGraph, micro_batches: int) -> dict[str, float]:
    times: dict[str, float] = {}
    for node in use_def.ops:
        repeats = workload.repeats[workload.layers.index_of(node)]
        times[node.name] = repeats / (1 if runs_on(node) is RunsOn.EVERY else micro_batches)
        for key in parameters_read(node):
            times.setdefault(use_def.program.inputs[key].name, repeats / micro_batches)
    return times


def _seams(workload: Workload, use_def: UseDefGraph) -> list[tuple[Value, Value]]:
    """What a layer takes in with what it hands on, if it stands for many that follow each other."""
    layer_of = {node: workload.layers.index_of(node) for node in use_def.ops}
    taken: dict[Any, list[Value]] = defaultdict(list)
    handed_on: dict[Any, list[Value]] = defaultdict(list)
    for value, uses in use_def.uses.items():
        if (maker := layer_of.get(value[0])) is not None:
            is_backward = meta_of(value[0]).backward
            readers = {
                layer_of.get(x.node) for x in uses if meta_of(x.node).backward == is_backward
            }
            if (following := maker + (-1 if is_backward else 1)) in readers:
                taken[following, is_backward, type_of_value(value)].append(value)
                handed_on[maker, is_backward, type_of_value(value)].append(value)
    return [
        pair
        for seam, values in taken.items()
        if workload.repeats[seam[0]] > 1
        for pair in zip(values, handed_on[seam], strict=False)
    ]
