"""A plan together with the program that it is for, and the same plan for another capture."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from oarlock.graph.analysis import memory
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.sizes import Largest, Size, Sizes, evaluated, is_symbolic
from oarlock.planner import staged
from oarlock.planner import whole_step as search
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.memory import memory_over_time
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.lowering.problem import Problem, rows_of
from oarlock.planner.lowering.transfer import transferred
from oarlock.planner.plans import HEADROOM, Plan, operators_under, sharding_of
from oarlock.planner.workload import Workload
from oarlock.spmd.passes.recompute import weights_in
from oarlock.spmd.placement import GroupedShard
from oarlock.spmd.sharding import ProgramSharding
from oarlock.spmd.use_def import UseDefGraph


@dataclass(frozen=True, eq=False)
class Planned:
    """The plan's figures are for the sizes of the capture, and the rest is for any."""

    workload: Workload
    plan: Plan
    use_def: UseDefGraph
    sharding: ProgramSharding
    peak_bytes_at: Callable[[Sizes], int]
    #: Given the samples of a batch, the numbers of micro-batches that it may have, best first.
    counts_for: Callable[[int], Iterable[int]] | None = None

    @staticmethod
    def of(workload: Workload, plan: Plan) -> "Planned":
        use_def = workload.flow_under(plan)
        return Planned(workload, plan, use_def, sharding_of(plan), lambda _: plan.peak_bytes)

    def within(self, limit: int, sizes: Sizes) -> Sizes | None:
        """The sizes, with as many micro-batches as it takes to fit. None if it cannot."""
        tried: Iterable[Sizes] = [sizes]
        if pipeline := self.plan.pipeline:
            samples = evaluated(self._samples, sizes)
            counts = self.counts_for(samples) if self.counts_for else [pipeline.micro_batches]
            tried = ({**sizes, pipeline_ops.COUNT: each, pipeline_ops.INDEX: 0} for each in counts)
        fitting = (x for x in tried if math.ceil(self.peak_bytes_at(x) * HEADROOM) <= limit)
        return next(fitting, None)

    def plan_at(self, sizes: Sizes) -> Plan:
        """With the memory and the micro-batches of another batch, for sizes that `within` gave."""
        plan = self.plan
        if growth := self.peak_bytes_at(sizes) - plan.peak_bytes:
            kind = next(each for each in plan.memory if each.endswith("activations"))
            plan = replace(plan, memory=plan.memory | {kind: plan.memory[kind] + growth})
        if plan.pipeline and self.counts_for:
            plan = _in_micro_batches(
                plan, evaluated(self._samples, sizes), sizes[pipeline_ops.COUNT]
            )
        return plan

    def leaves_no_rank_empty(self, sizes: Sizes) -> bool:
        smallest = _of_last_micro_batch(sizes)
        return all(evaluated(units, smallest) >= ranks for units, ranks in self._symbolic_shards)

    @functools.cached_property
    def _samples(self) -> int:
        return rows_of(self.workload.program)

    @functools.cached_property
    def _symbolic_shards(self) -> set[tuple[int, int]]:
        return {
            (each.units, ranks)
            for options, ranks in zip(self.sharding.axes, self.sharding.mesh, strict=True)
            for option in set(options.values())
            for each in option.slots
            if isinstance(each, GroupedShard) and is_symbolic(each.units)
        }


def for_whole_step(
    basis: Planned, workload: Workload, problem: Problem, hardware: Hardware
) -> Planned:
    axes = transferred(problem, basis.use_def, basis.sharding.axes, lambda *_: True)
    sharding, plan = replace(basis.sharding, axes=axes), basis.plan
    chosen = search.evaluate(CostModel(hardware, problem), sharding, plan.origin)
    state, passing = memory_over_time(problem, sharding, chosen.local)
    plan = replace(search.to_plan(chosen, plan.ranks, plan.memory_limit), dtype=workload.dtype)
    held, largest = sum(state.values()), Largest(passing)
    return Planned(
        workload, plan, problem.use_def, sharding, lambda sizes: held + largest.at(sizes)
    )


def for_micro_batches(
    basis: Planned, workload: Workload, sizes: Sizes, count_for: Callable[[int], int], count: int
) -> Planned:
    """`sizes` and `count` are those of the capture. `count_for` gives that of another batch."""
    plan, sizes = basis.plan, {**sizes, pipeline_ops.COUNT: count, pipeline_ops.INDEX: 0}
    assert plan.pipeline is not None
    symbol = Size.opaque(pipeline_ops.COUNT, count) if count > 1 else 1
    use_def = workload.in_micro_batches(symbol, plan.pipeline.recompute)
    problem = replace(workload.problem(use_def, plan.stage_mesh), settled=plan.parameter_shardings)
    smallest = _of_last_micro_batch(sizes)
    axes = transferred(
        problem, basis.use_def, basis.sharding.axes, lambda x, n: evaluated(x.units, smallest) >= n
    )
    sharding, activations = replace(basis.sharding, axes=axes), _scaled_activations(basis, use_def)
    plan = replace(
        _in_micro_batches(plan, workload.rows, count),
        step_seconds=(plan.step_seconds or 0) * workload.flops / (basis.workload.flops or 1),
        memory=plan.memory | {"activations": activations(sizes)},
        fingerprint=use_def.program.fingerprint(),
        operators=operators_under(use_def, sharding),
    )
    held = plan.peak_bytes - plan.memory["activations"]
    # More of them would change what BatchNorm sees, or leave a replica no sample.
    may_add, replicas = count > 1 and workload.splits_exactly(symbol), staged.choices_of(plan, 1).dp

    def counts_for(samples: int) -> Iterable[int]:
        least = count_for(samples) if count > 1 else 1
        return range(least, max(least, samples // replicas * may_add) + 1)

    return Planned(workload, plan, use_def, sharding, lambda x: held + activations(x), counts_for)


def _in_micro_batches(plan: Plan, samples: int, count: int) -> Plan:
    assert plan.pipeline is not None
    pipeline = replace(plan.pipeline, micro_batches=count, rows=-(-samples // count))
    origin = staged.in_words(staged.choices_of(plan, count), samples)
    return replace(plan, origin=origin, pipeline=pipeline)


def _of_last_micro_batch(sizes: Sizes) -> Sizes:
    return {**sizes, pipeline_ops.INDEX: sizes.get(pipeline_ops.COUNT, 1) - 1}


def _scaled_activations(basis: Planned, use_def: UseDefGraph) -> Callable[[Sizes], int]:
    """The fullest stage's grow as a micro-batch's do, and with the number that are in flight."""
    plan, pipeline = basis.plan, basis.plan.pipeline
    assert pipeline is not None
    most = math.inf if pipeline.schedule == "FThenB" else plan.stages * pipeline.virtual_stages
    planned = max(_activations(basis.use_def).at({}), 1) * min(pipeline.micro_batches, most)
    scale, own = plan.memory["activations"] / planned, _activations(use_def)
    return lambda sizes: math.ceil(scale * own.at(sizes) * min(sizes[pipeline_ops.COUNT], most))


def _activations(use_def: UseDefGraph) -> Largest:
    program, owner = use_def.program, memory.owners(use_def.program)
    sums = [node for node in use_def.ops if node.target is pipeline_ops.accumulate]
    besides = {*weights_in(program), *sums, *(owner[x.all_input_nodes[0]] for x in sums)}
    return Largest(nbytes for _, nbytes in memory.bytes_in_use(program, besides))
