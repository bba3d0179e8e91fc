"""The plan for a running job: of the whole step at once, or in stages and micro-batches."""

import math
import time
from collections.abc import Iterator, Sequence

from oarlock.base.errors import PlanError
from oarlock.base.sizes import format_size
from oarlock.planner import staged
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.cost.prediction import Prediction
from oarlock.planner.lowering.problem import Problem
from oarlock.planner.plans import HEADROOM, Plan
from oarlock.planner.search import rank_order as ordering
from oarlock.planner.survey import Pins, Survey
from oarlock.planner.whole_step import Candidate, evaluate, search, to_plan
from oarlock.planner.workload import Workload

#: The survey takes seconds. It is spared unless communication takes this much of a step.
_WORTH_A_SURVEY, _SECONDS_WORTH_A_SURVEY = 0.2, 0.01
#: Micro-batches must promise this, for the cost model knows small kernels least well.
_CLEAR_GAIN = 0.9
_FINALISTS = 3


def whole_step(
    problems: Sequence[Problem],
    hardware: Hardware,
    limit: int,
    solves: bool,
    seconds: float,
    may_reorder: bool,
) -> tuple[Plan, bool]:
    """The best plan without micro-batches, and whether one with them might do much better."""
    chosen = search(problems, hardware, limit, solves, seconds)
    plan = to_plan(chosen, hardware.devices, limit)
    if may_reorder and len(hardware.cluster.machines) > 1:
        moved = ordering.placed(hardware, ordering.flows_in(plan.mesh, plan.collectives))
        rival = evaluate(CostModel(moved, chosen.problem), chosen.sharding, chosen.origin)
        if rival.seconds < chosen.seconds:
            chosen, plan = rival, to_plan(rival, moved.devices, limit)
    return plan, not plan.fits or _talks_much(chosen)


def surveyed(
    workload: Workload,
    hardware: Hardware,
    pins: Pins,
    limit: int,
    seconds: float,
    rival: Plan | None,
) -> Plan:
    """The survey's best, unless the `rival` is as good. If none fits, the one that needs least."""
    to_beat = _CLEAR_GAIN * (rival.step_seconds or 0) if rival and rival.fits else math.inf
    plans = [rival] if rival else []
    for plan in _finalists(
        Survey(workload, hardware, pins), limit, time.monotonic() + seconds, to_beat
    ):
        if plan.fits:
            return plan
        plans.append(plan)
    return min(plans, key=lambda each: (not each.fits, each.peak_bytes))


def checked(plan: Plan, has_searched: bool) -> Plan:
    if plan.fits:
        return plan
    least = math.ceil(plan.peak_bytes * HEADROOM)
    hints = [
        "a smaller batch with gradient_merge",
        "recompute",
        *['auto_mode="full"'] * (not has_searched),
    ]
    raise PlanError(
        f"No plan fits in {format_size(plan.memory_limit)} a rank. The smallest memory_limit that "
        f"would do is {least} bytes ({format_size(least)}). To need less, try {', '.join(hints)}, "
        "or more ranks."
    )


def _finalists(survey: Survey, limit: int, deadline: float, to_beat: float) -> Iterator[Plan]:
    """The last does not depend on the limit, so that the smallest limit that is named will do."""
    ranked = survey.run(limit, deadline, to_beat=to_beat).ranked()[:_FINALISTS]
    fitting = [x for x in ranked if x.needs <= limit and x.seconds < to_beat]
    for found in fitting:
        yield _completed(survey, ordering.well_placed(found), limit)
    if to_beat == math.inf:
        yield _completed(survey, survey.run(0, deadline).ranked()[0], limit)


def _completed(survey: Survey, found: Prediction, limit: int) -> Plan:
    outline = staged.of_weights_alone(found, survey.sharding_of(found.choices), limit)
    return staged.completed(found.workload, found.hardware, found.choices, limit, earlier=outline)


def _talks_much(chosen: Candidate) -> bool:
    talking = chosen.seconds - chosen.computing
    return talking > max(_WORTH_A_SURVEY * chosen.seconds, _SECONDS_WORTH_A_SURVEY)
