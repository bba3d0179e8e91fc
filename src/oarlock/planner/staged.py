"""From the choices of a pipeline to a `Plan`: for all operators, or for the weights alone."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from torch import fx

from oarlock.base.errors import PlanError
from oarlock.base.words import counted
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.cost.prediction import Choices, Prediction
from oarlock.planner.cost.profile import profile_of
from oarlock.planner.plans import (
    Pipeline,
    Plan,
    TensorPlan,
    Traffic,
    operators_under,
    parameters_under,
)
from oarlock.planner.stage_sharding import StageSharding
from oarlock.planner.workload import Workload
from oarlock.spmd.pipeline.stages import Chunks

PinnedStage = Callable[[fx.Node], int | None]


def owners_in(plan: Plan, workload: Workload) -> dict[str, int]:
    """Each parameter's stage. All stages hold a scalar, and one that no module does."""
    ownable = (x for x in plan.parameters.items() if x[1].shape and x[0] not in workload.kept_whole)
    return {key: each.stage for key, each in ownable}


def chunks_of(workload: Workload, plan: Plan, pinned_to: PinnedStage) -> Chunks:
    assert plan.pipeline is not None
    layers = workload.layers_for(plan.stages * plan.pipeline.virtual_stages)
    return Chunks.of(workload.program, layers, plan.stages, owners_in(plan, workload), pinned_to)


def choices_of(plan: Plan, micro_batches: int) -> Choices:
    pipeline = plan.pipeline
    assert pipeline is not None
    mesh, rest = tuple(plan.stage_mesh), (pipeline.zero, pipeline.recompute, pipeline.schedule)
    return Choices(
        plan.stages, mesh, pipeline.data_axis, micro_batches, pipeline.virtual_stages, *rest
    )


def completed(
    workload: Workload,
    hardware: Hardware,
    choices: Choices,
    limit: int,
    *,
    zero_levels: Iterable[int] = (),
    earlier: Plan | None = None,
    owners: Mapping[str, int] | None = None,
    pinned_to: PinnedStage = lambda _: None,
) -> Plan:
    """A plan that can run.

    Args:
        zero_levels: To try in place of that of `choices`, until one fits.
        earlier: A plan whose weights stay where they are.
        owners: The stages of some parameters. Without them or `earlier`, the layers are balanced.
    """
    if choices.stages > 1 and not workload.optimizer.is_elementwise:
        raise PlanError(
            "A pipeline's stages need an optimizer that updates each element by itself, as SGD and "
            "Adam do."
        )
    settled = earlier.parameter_shardings if earlier else None
    is_tensor_parallel = bool(earlier and earlier.pipeline and earlier.pipeline.is_tensor_parallel)
    given = choices.micro_batches, choices.mesh, choices.data_axis, is_tensor_parallel, settled
    stage = StageSharding.solved(workload, hardware, *given).recomputing(choices.recompute)
    costs, chunks = CostModel(hardware, stage.problem), choices.stages * choices.virtual_stages
    layers = workload.layers_for(chunks)
    owners = owners_in(earlier, workload) if earlier else owners
    profile, starts = profile_of(stage.with_zero(0), costs, layers, costs.bucket_bytes), None
    if owners is not None:
        spans = Chunks.of(workload.program, layers, choices.stages, owners, pinned_to).first_spans
        starts = [bisect.bisect_left(layers.first_spans, each) for each in spans]
        choices = replace(choices, virtual_stages=len(starts) // choices.stages)
    elif len(layers.names) < chunks:
        raise PlanError(f"The model has {len(layers.names)} layer(s): too few for {chunks} chunks.")
    for zero in zero_levels or [choices.zero]:
        prediction = Prediction(
            workload, hardware, profile, replace(choices, zero=zero), starts or ()
        )
        if (prediction := prediction if starts else prediction.balanced(limit)).needs <= limit:
            break
    # A small model would otherwise have all its weights in one bucket, gathered at once.
    bucket_bytes = min(costs.bucket_bytes, int(profile.largest.max()) + 1)
    use_def, sharding = stage.problem.use_def, stage.with_zero(zero).sharding(bucket_bytes)
    stages = {key: prediction.stage_of_layers[home] for key, home in profile.homes.items()}
    stages |= owners or {}
    parameters = parameters_under(use_def, sharding).items()
    return replace(
        outlined(prediction, {k: replace(x, stage=stages.get(k, 0)) for k, x in parameters}, limit),
        replicated_operators=use_def.without_rules(),
        fingerprint=use_def.program.fingerprint(),
        operators=operators_under(use_def, sharding),
        bucket_bytes=bucket_bytes,
        overlaps=hardware.overlaps,
        pipeline=_pipeline(prediction, is_tensor_parallel),
    )


def of_weights_alone(prediction: Prediction, replica: StageSharding, limit: int) -> Plan:
    """What the survey has found, for all the model's layers, whichever of them were captured."""
    workload, choices, profile = prediction.workload, prediction.choices, prediction.profile
    stage = replica.with_zero(choices.zero, ranks=choices.dp)
    captured = parameters_under(stage.problem.use_def, stage.sharding(1))
    layers = workload.layers_for(choices.stages * choices.virtual_stages)
    played: list[list[tuple[str, int]]] = [[] for _ in layers.names]
    for (real, like), number in zip(
        workload.all_layers(layers), prediction.stage_of_layers, strict=True
    ):
        played[like].append((real, number))
    parameters = {}
    for key, each in captured.items():
        home = profile.homes.get(key, 0)
        is_inside = key.startswith(prefix := f"{layers.names[home]}.")
        for real, number in played[home] if is_inside else played[home][:1]:
            name = f"{real}.{key.removeprefix(prefix)}" if is_inside else key
            parameters[name] = replace(each, stage=number)
    return outlined(prediction, parameters, limit)


def outlined(prediction: Prediction, parameters: dict[str, TensorPlan], limit: int) -> Plan:
    choices, devices = prediction.choices, prediction.hardware.devices
    rank_of = {device: rank for rank, device in enumerate(sorted(devices))}
    return Plan(
        mesh=[choices.stages, *choices.mesh],
        ranks=[rank_of[each] for each in devices],
        origin=in_words(choices, prediction.workload.rows),
        parameters=parameters,
        step_seconds=prediction.seconds,
        memory=max(prediction.memory, key=lambda each: sum(each.values())),
        memory_limit=limit,
        collectives=_traffic(prediction),
        pipeline=_pipeline(prediction, is_tensor_parallel=True),
        dtype=prediction.workload.dtype,
    )


def in_words(choices: Choices, rows: int) -> str:
    schedule: str = choices.schedule
    if choices.virtual_stages > 1:
        schedule += f", {choices.virtual_stages} chunks each"
    count = choices.micro_batches
    parts = [
        (f"{choices.stages} stages ({schedule})", choices.stages > 1),
        (f"data parallel {choices.dp}", choices.dp > 1),
        (f"ZeRO {choices.zero}", choices.dp > 1 and choices.zero),
        (f"tensor parallel {choices.tp}", choices.tp > 1),
        (f"{counted(count, 'micro-batch')} of {counted(-(-rows // count), 'row')}", True),
        (f"{choices.recompute} recomputation", choices.recompute != "none"),
    ]
    return ", ".join(text for text, applies in parts if applies)


def _pipeline(prediction: Prediction, is_tensor_parallel: bool) -> Pipeline:
    chosen = prediction.choices
    return Pipeline(
        chosen.schedule,
        chosen.virtual_stages,
        chosen.micro_batches,
        -(-prediction.workload.rows // chosen.micro_batches),
        chosen.data_axis,
        chosen.zero,  # type: ignore[arg-type]
        chosen.recompute,
        is_tensor_parallel,
    )


def _traffic(prediction: Prediction) -> list[Traffic]:
    """That of one rank of each stage, together."""
    counts, sizes = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    for stage in prediction.collectives():
        for (name, axis), (count, nbytes) in stage.items():
            counts[name, axis + 1] += count
            sizes[name, axis + 1] += nbytes
    times = prediction.choices.micro_batches * (1 + prediction.workload.trains)
    for *_, nbytes in prediction.messages():
        counts["send", 0] += times
        sizes["send", 0] += times * nbytes
    return [Traffic(*kind, counts[kind], sizes[kind]) for kind in sorted(counts)]
