"""Plans from before: the cache on disk, and checking that a plan holds for this program."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from oarlock.base import host
from oarlock.base.errors import PlanError
from oarlock.graph.program import meta_of
from oarlock.planner.lowering.problem import Problem, can_be_stored, nest_plainly
from oarlock.planner.plans import Plan, sharding_of
from oarlock.spmd.placement import GroupedShard, Placements, are_compatible
from oarlock.spmd.sharding import ParameterSharding


def cache_file(circumstances: Iterable[object]) -> Path:
    folder = host.cache_folder()
    return folder / "plans" / f"{xxhash.xxh3_128_hexdigest(repr([*circumstances]).encode())}.json"


def remember(plan: Plan, file: Path) -> None:
    with contextlib.suppress(OSError):  # a home that cannot be written to only costs time
        plan.save(file)


def parameter_shardings_in(
    plan: Plan, shapes: Mapping[str, Iterable[int]], size: int
) -> dict[str, ParameterSharding]:
    """Refuses a plan for another model, or for another number of ranks."""
    if sorted(plan.ranks) != list(range(size)) or len(plan.ranks) != math.prod(plan.mesh):
        raise PlanError(
            f"The plan is for a mesh of {plan.mesh}, but the job has {size} rank(s). Plan again "
            'for those, or leave the plan out and set auto_mode="full". Checkpoints load under '
            "any plan."
        )
    mesh, data_axis = plan.stage_mesh, plan.pipeline and plan.pipeline.data_axis
    if (data_axis or 0) >= len(mesh):
        raise PlanError(f"The plan's pipeline does not suit its mesh of {plan.mesh}.")
    for key in sorted(shapes.keys() | plan.parameters.keys()):
        ours = list(shapes[key]) if key in shapes else "absent"
        theirs = plan.parameters[key].shape if key in plan.parameters else "absent"
        if ours != theirs:
            raise PlanError(
                f"The plan is for another model: {key} is {theirs} there, and {ours} here."
            )
        if plan.parameters[key].stage >= plan.stages:
            raise PlanError(f"The plan has {plan.stages} stage(s), and {key} beyond them.")
        for placements in plan.parameters[key].parameter_sharding:
            pairs = zip(placements, mesh, strict=False)
            fits = all(can_be_stored(each, plan.parameters[key].shape, n) for each, n in pairs)
            if len(placements) != len(mesh) or not fits or not nest_plainly(placements):
                raise PlanError(
                    f"The plan has {key} as {[*map(str, placements)]}, which cannot be."
                )
    return plan.parameter_shardings


def holds(plan: Plan, problem: Problem) -> bool:
    """Whether its operators' options can be used as they are. Only the rules are trusted."""
    use_def, sharding = problem.use_def, sharding_of(plan)
    if plan.fingerprint != use_def.program.fingerprint() or sharding.mesh != problem.mesh:
        return False
    if any(node.name not in axis for axis in sharding.axes for node in use_def.nodes):
        return False
    for axis, fixed, ranks in zip(sharding.axes, problem.replicated(), problem.mesh, strict=True):
        if any(axis[node.name] != fixed[node.name] for node in use_def.inputs):
            return False
        draws: dict[int, object] = {}
        for node in use_def.ops:
            strategy = axis[node.name]
            if not use_def.offers(node, strategy) or any(
                isinstance(x, GroupedShard) and x.units < ranks for x in strategy.slots
            ):
                return False
            draw = meta_of(node).draw
            if draw is not None and draws.setdefault(draw, strategy) != strategy:
                return False
    return len(problem.mesh) == 1 or all(
        _are_apart(x) for n in use_def.ops for x in sharding.of_slots(n)
    )


def _are_apart(placements: Placements) -> bool:
    return all(itertools.starmap(are_compatible, itertools.combinations(placements, 2)))
