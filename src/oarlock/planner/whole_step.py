"""The fastest sharding of the whole step that fits, among the solver's and the plain ones."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from oarlock.graph.program import InputRole, Program, meta_of, name_of, type_of
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.memory import peak_memory
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.lowering.data_parallel import data_parallel
from oarlock.planner.lowering.problem import Axes, Problem
from oarlock.planner.plans import HEADROOM, Plan, Traffic, operators_under, parameters_under
from oarlock.spmd.partition import partition
from oarlock.spmd.passes import optimize
from oarlock.spmd.placement import MeshCoordinate
from oarlock.spmd.sharding import ProgramSharding

_STAGES = {0: "data parallel", 1: "ZeRO stage 1", 2: "ZeRO stage 2", 3: "ZeRO stage 3"}
#: What all of a rank's memory may cost in the solver's objective, in steps of the fastest plan.
_PRICES = (0.03, 0.1, 0.3, 1, 3, 10, 1000)


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    origin: str
    sharding: ProgramSharding
    local: Program
    seconds: float
    #: The part of those that is not communication.
    computing: float
    memory: dict[str, int]
    overlaps: bool

    @property
    def needs(self) -> int:
        return math.ceil(sum(self.memory.values()) * HEADROOM)


def evaluate(costs: CostModel, sharding: ProgramSharding, origin: str) -> Candidate:
    """Judged by the very program that the fullest rank would run."""
    problem = costs.problem
    local = partition(problem.use_def, sharding, MeshCoordinate.first(problem.mesh), problem.device)
    # A collective that runs beside others holds its memory for longer.
    overlaps = costs.hardware.overlaps and not sharding.regather
    optimize(local, overlaps, problem.keeps_buffers(sharding))
    seconds, memory = costs.step(sharding, local, overlaps), peak_memory(problem, sharding, local)
    return Candidate(problem, origin, sharding, local, *seconds, memory, overlaps)


def search(
    problems: Sequence[Problem], hardware: Hardware, limit: int, solves: bool, seconds: float
) -> Candidate:
    """There is a problem for each mesh. Unless it `solves`, the plan is the plainest that fits.

    If none fits, it is the one that needs the least.
    """
    deadline, found = time.monotonic() + seconds, []
    for candidate in _plain(CostModel(hardware, problems[0]), limit):
        if not solves and candidate.needs <= limit:
            return candidate
        found.append(candidate)
    for problem in problems if solves and hardware.size > 1 else ():
        found += _solved(CostModel(hardware, problem), limit, deadline)
    if fitting := [each for each in found if each.needs <= limit]:
        return min(fitting, key=lambda each: each.seconds)
    return min(found, key=lambda each: each.needs)


def _plain(costs: CostModel, limit: int) -> Iterator[Candidate]:
    problem = costs.problem
    is_free = not (problem.stage or problem.settled) and math.prod(problem.mesh) > 1
    for stage in (0, 2, 3) if is_free else (problem.stage,):
        axes = data_parallel(problem, stage)
        origin = "batch cut, state as planned before" if problem.settled else _STAGES[stage]
        yield (roomy := evaluate(costs, _sharding(costs, axes, is_tight=False), origin))
        if roomy.needs > limit:
            yield evaluate(costs, _sharding(costs, axes, is_tight=True), origin)


def _solved(costs: CostModel, limit: int, deadline: float) -> Iterator[Candidate]:
    """Memory is not a constraint but has a price, which is raised until the plan fits."""
    from oarlock.planner.search.solver import AxisSolver  # late: SciPy takes half a second to load

    problem = costs.problem
    start = data_parallel(problem) if len(problem.mesh) > 1 else problem.replicated()
    # The last axis is solved beside data parallelism, and then each other beside what was found.
    order = range(len(problem.mesh) - 1, -1, -1)
    first = AxisSolver(costs, order[0], start)

    def at(price: float) -> Candidate | None:
        axes = list(start)
        for axis in order:
            solver = first if axis == order[0] else AxisSolver(costs, axis, axes)
            if (options := solver.solve(price, deadline)) is None:
                return None
            axes[axis] = options
        return evaluate(costs, _sharding(costs, axes, is_tight=price > 0), "found by search")

    if (fastest := at(0)) is None:
        return
    yield fastest
    low, high, index = 0, len(_PRICES), len(_PRICES) - 1
    while fastest.needs > limit and low < high:
        if (candidate := at(_PRICES[index] * fastest.seconds / fastest.needs)) is None:
            return
        yield candidate
        low, high = (low, index) if candidate.needs <= limit else (index + 1, high)
        index = (low + high) // 2


def _sharding(costs: CostModel, axes: Axes, is_tight: bool) -> ProgramSharding:
    """Where memory is tight, no measurement counts, so that a limit that did once does again."""
    problem = costs.problem
    weights = sum(
        type_of(x).nbytes for x in problem.use_def.inputs if meta_of(x).role is InputRole.PARAMETER
    )
    bucket_bytes = min(weights // 32 + 1, 2**22) if is_tight else costs.bucket_bytes
    return ProgramSharding(problem.mesh, axes, bucket_bytes, regather=is_tight)


def to_plan(chosen: Candidate, ranks: Sequence[int], limit: int) -> Plan:
    use_def, sharding = chosen.problem.use_def, chosen.sharding
    counts, sizes = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    for node in chosen.local.calls():
        if resharding := meta_of(node).resharding:
            counts[kind := (name_of(node.target), resharding.axis)] += 1
            sizes[kind] += resharding.nbytes
    return Plan(
        mesh=list(sharding.mesh),
        ranks=list(ranks),
        origin=chosen.origin,
        parameters=parameters_under(use_def, sharding),
        step_seconds=chosen.seconds,
        memory=chosen.memory,
        memory_limit=limit,
        collectives=[Traffic(*kind, counts[kind], sizes[kind]) for kind in sorted(counts)],
        replicated_operators=use_def.without_rules(),
        fingerprint=use_def.program.fingerprint(),
        operators=operators_under(use_def, sharding),
        bucket_bytes=sharding.bucket_bytes,
        regather=sharding.regather,
        overlaps=chosen.overlaps,
        keeps_buffers=chosen.problem.keeps_buffers(sharding),
    )
