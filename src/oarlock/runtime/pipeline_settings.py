"""What a `Strategy` fixes of a pipeline, and the defaults for the rest."""

from collections.abc import Sequence

from oarlock.base.errors import ArgumentError
from oarlock.planner.cost.prediction import Choices
from oarlock.planner.plans import Plan
from oarlock.planner.staged import choices_of
from oarlock.planner.strategy import Strategy
from oarlock.planner.survey import Pins
from oarlock.planner.workload import Workload, micro_batches_in
from oarlock.tensor.mesh import ProcessMesh

#: The bubble is then under a fifth of the step.
_MICRO_BATCHES_A_STAGE = 4


def pins_in(strategy: Strategy, size: int) -> Pins:
    pipeline, sharding = strategy.pipeline, strategy.sharding
    if not pipeline.enable:
        return Pins()
    mode, stages = pipeline.schedule_mode.lower(), pipeline.asked("pp_degree")
    if stages and size % stages:
        raise ArgumentError(f"pipeline.pp_degree is {stages}, which does not divide {size} ranks.")
    return Pins(
        dp=sharding.degree if sharding.enable else None,
        pp=stages,
        micro_batch=pipeline.asked("micro_batch_size"),
        micro_batches=pipeline.asked("accumulate_steps"),
        virtual_stages=pipeline.asked("vpp_degree") or (2 if mode in ("vpp", "interleaved") else 1),
        zero=sharding.stage if sharding.enable else None,
        schedule="FThenB" if mode == "fthenb" else "1F1B",
        least_stages=1 if stages or sharding.degree else min(size, 2),
    )


def plain_choices(strategy: Strategy, workload: Workload, size: int) -> Choices:
    """Each stage is data parallel. By default it is one rank."""
    pins = pins_in(strategy, size)
    stages = pins.pp or size // (pins.dp or 1)
    return _choices(pins, workload, stages, (size // stages,), 0)


def annotated_choices(
    strategy: Strategy, workload: Workload, meshes: Sequence[ProcessMesh], uncut_axes: Sequence[int]
) -> Choices:
    pins = pins_in(strategy, len(meshes) * meshes[0].size)
    if pins.pp not in (None, len(meshes)):
        raise ArgumentError(
            f"pipeline.pp_degree is {pins.pp}, but the annotations are on {len(meshes)} mesh(es). "
            "Put each stage's layers on a mesh of their own."
        )
    data_axis = max(uncut_axes, key=meshes[0].dim_size, default=None)
    return _choices(pins, workload, len(meshes), tuple(meshes[0].shape), data_axis)


def zero_levels(strategy: Strategy, choices: Choices) -> Sequence[int]:
    """To try in turn."""
    return (
        [strategy.sharding.stage] if strategy.sharding.enable else range(4 if choices.dp > 1 else 1)
    )


def micro_batches_for(strategy: Strategy, earlier: Plan, samples: int) -> int:
    """For another batch or mode than that which `earlier` was made for."""
    assert earlier.pipeline is not None
    pins, choices = pins_in(strategy, len(earlier.ranks)), choices_of(earlier, 1)
    if strategy.plan is None and (asked := pins.count_for(samples, choices.dp)):
        return asked
    is_whole = earlier.pipeline.micro_batches == 1
    return 1 if is_whole else micro_batches_in(samples, earlier.pipeline.rows)


def has_asked_for_micro_batches(strategy: Strategy) -> bool:
    """Then the step has them, even if that changes what BatchNorm sees."""
    return any(map(strategy.pipeline.asked, ("micro_batch_size", "accumulate_steps"))) or bool(
        strategy.plan
    )


def _choices(
    pins: Pins, workload: Workload, stages: int, mesh: tuple[int, ...], data_axis: int | None
) -> Choices:
    dp = 1 if data_axis is None else mesh[data_axis]
    if pins.dp not in (None, dp):
        raise ArgumentError(f"sharding.degree is {pins.dp}, but each stage has {dp} replica(s).")
    if (count := pins.count_for(workload.rows, dp)) is None:
        count = workload.count_for(max(workload.rows // (_MICRO_BATCHES_A_STAGE * stages), dp))
        count = count if workload.splits_exactly(count) else 1
    virtual_stages = (pins.virtual_stages or 1) if stages > 1 else 1
    return Choices(stages, mesh, data_axis, count, virtual_stages, schedule=pins.schedule)
