"""A finalist's layers are split into stages, and it is judged by the programs of those."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import fx

from oarlock.base.errors import PlanError
from oarlock.graph.program import InputRole, role_of, type_of
from oarlock.planner.config import ParallelConfig
from oarlock.planner.cost.attribution import LayerAttribution, StageAttribution
from oarlock.planner.cost.prediction import Prediction
from oarlock.planner.hardware import Hardware
from oarlock.planner.lowering.lower import LoweredStep
from oarlock.planner.plans import parameter_stages_of
from oarlock.planner.search.request import PlanRequest


def by_layers(step: LoweredStep, hardware: Hardware, chunks: int) -> Prediction:
    """Predict a step that is not yet split, with layers that are fine enough for so many chunks."""
    return Prediction.of(step, hardware, [LayerAttribution(step, chunks)])


def judge(request: PlanRequest, step: LoweredStep, hardware: Hardware) -> Prediction:
    """Predict a lowered step, with its layers in the stages that are fixed for them or balanced."""
    config, workload = step.config, request.workload
    if config.stages > 1 and (gathered := workload.optimizer.gathered):
        raise PlanError(
            "A pipeline's stages need torch.optim.Muon, or an optimizer that updates each element "
            f"by itself, as SGD and Adam do. That of {gathered[0]} is neither."
        )
    # Layers that were not captured are in no program, so only the layers' figures can tell.
    if not config.is_pipelined or workload.represented:
        return _balanced(request, step, hardware)
    stage_of = request.annotated.stage_of if request.annotated else lambda _: None
    if request.previous or request.annotated or config.stages == 1:
        fixed = _fixed_stages(request, workload.unshardable)
        spans = workload.chunks_for(config, fixed, stage_of).first_spans
        layers = workload.layers_for(config.chunks)
        starts: Sequence[int] = [bisect.bisect_left(layers.first_spans, each) for each in spans]
    else:
        starts = _balanced(request, step, hardware).starts
    owners = {
        key: stage
        for key, node, stage in parameter_stages(request, config, starts)
        if type_of(node).shape and key not in workload.unshardable
    }
    chunks = workload.chunks_for(config, owners, stage_of)
    stages = [
        StageAttribution(step.of_stage(chunks, owners, x), chunks, x) for x in range(config.stages)
    ]
    config = replace(config, virtual_stages=len(chunks.first_spans) // config.stages)
    return replace(Prediction.of(step, hardware, stages), config=config, starts=starts)


def parameter_stages(
    request: PlanRequest, config: ParallelConfig, starts: Sequence[int]
) -> Iterator[tuple[str, fx.Node, int]]:
    """Yield each parameter's key, the captured input that it is like, and its stage."""
    workload, fixed = request.workload, _fixed_stages(request, ())
    layers, represented = workload.layers_for(config.chunks), defaultdict(list)
    for index, (name, captured) in enumerate(workload.all_layers(layers)):
        represented[captured].append((name, (bisect.bisect(starts, index) - 1) % config.stages))
    readers = workload.readers(layers)
    for key, node in workload.program.inputs.items():
        if role_of(node) is InputRole.PARAMETER:
            layer = readers.get(key, [0])[0]
            is_inside = key.startswith(prefix := f"{layers.names[layer]}.")
            for name, stage in represented[layer][: None if is_inside else 1]:
                real = f"{name}.{key.removeprefix(prefix)}" if is_inside else key
                yield real, node, fixed.get(real, stage)


def _fixed_stages(request: PlanRequest, besides: Sequence[str]) -> dict[str, int]:
    if request.previous:
        return parameter_stages_of(request.previous, besides)
    return dict(request.annotated.parameter_stages) if request.annotated else {}


def _balanced(request: PlanRequest, step: LoweredStep, hardware: Hardware) -> Prediction:
    workload, chunks = step.workload, step.config.chunks
    if (count := len(workload.all_layers(workload.layers_for(chunks)))) < chunks:
        raise PlanError(f"The model has {count} layer(s): too few for {chunks} chunks.")
    return by_layers(step, hardware, chunks).balanced(request.memory_limit)
