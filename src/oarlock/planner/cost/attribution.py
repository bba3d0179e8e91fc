"""Each cost of a partitioned program is attributed to a part of the model, and to a phase.

A finalist's stages each have a program, whose parts are their chunks. Before there are stages, the
parts of the whole step's program are its layers, from which any split can be estimated.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from oarlock.cluster.routes import Matrix
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import RunsOn, Value, meta_of, runs_on, type_of
from oarlock.graph.sizes import is_symbolic
from oarlock.planner.lowering.lower import LoweredStep
from oarlock.spmd.graph_resharder import is_weight
from oarlock.spmd.pipeline.schedules import Phase
from oarlock.spmd.pipeline.stages import Chunks, weight_gradient_calls


class PartPhase(NamedTuple):
    """Work belongs to one phase of one part of the model, which is a layer or a chunk."""

    part: int
    phase: Phase


class Attribution:
    """It tells where each call, value and parameter of a lowered step belongs."""

    #: This has each call of the partitioned program, and each operator before partitioning.
    of_calls: dict[fx.Node, PartPhase]
    of_operators: Mapping[fx.Node, PartPhase]
    #: For each parameter, these parts read it, in order. It belongs to the first, or to this one.
    readers: Mapping[str, Sequence[int]]
    first_part = 0

    def __init__(self, step: LoweredStep, representatives: Sequence[int]) -> None:
        """For each of the model's parts, `representatives` has the captured one that it is like."""
        self.step, self.representatives = step, representatives
        self.parts = max(representatives) + 1
        types = [type_of(each) for each in step.problem.use_def.inputs]
        #: Arrays of sizes have this dtype, which keeps symbols if the step has any.
        self.dtype = object if is_symbolic([types, step.config.micro_batches]) else float

    def of_parameter(self, key: str) -> int:
        return self.readers.get(key, [self.first_part])[0]

    def of_value(self, value: Value) -> int:
        """Return the part of a value of the program before partitioning."""
        place = self.of_operators.get(value[0])
        return place.part if place else self.of_parameter(meta_of(value[0]).key)

    def of_transfer(self, call: fx.Node, value: Value) -> PartPhase:
        """Return the place of a collective on a weight or a gradient."""
        return self.of_calls[call]

    def array(self, by_part: Mapping[int, Any]) -> Matrix:
        """Spread the captured parts' figures over all of the model's."""
        return np.array([by_part.get(each, 0) for each in self.representatives], self.dtype)


class LayerAttribution(Attribution):
    """Its parts are layers that are fine enough for so many chunks."""

    def __init__(self, step: LoweredStep, chunks: int) -> None:
        workload, use_def = step.workload, step.problem.use_def
        self.layers = layers = workload.layers_for(chunks)
        super().__init__(step, [index for _, index in workload.all_layers(layers)])
        self.readers = workload.readers(layers)
        late = (
            weight_gradient_calls(use_def.program, layers.index_of) if step.config.schedule else ()
        )
        self.of_operators = {
            x: PartPhase(layers.index_of(x), Phase(meta_of(x).backward + (x in late)))
            for x in use_def.ops
        }
        self.of_calls, place = {}, PartPhase(0, Phase.BACKWARD)
        awaited: set[fx.Node] = set()
        for node in reversed([*step.program.calls()]):
            meta = meta_of(node)
            # A reshard goes to the operator that needs it.
            place = self.of_operators[meta.origin] if meta.origin else place
            phase = max(place.phase, Phase.BACKWARD) if meta.backward else Phase.FORWARD
            # A fused kernel may give a weight's gradient, and also what backward waits for.
            if not awaited.isdisjoint(node.users) or (meta.origin and phase is Phase.BACKWARD):
                awaited.add(node)
                phase = min(phase, Phase.BACKWARD)
            self.of_calls[node] = PartPhase(place.part, phase)

    def of_transfer(self, call: fx.Node, value: Value) -> PartPhase:
        """A bucket holds several layers' tensors. In a stage, each would travel for its own."""
        phase = Phase.BACKWARD if is_weight(value) else Phase.WEIGHTS
        is_backward = runs_on(call) is not RunsOn.FIRST and meta_of(call).backward
        return PartPhase(self.of_value(value), phase if is_backward else Phase.FORWARD)


class StageAttribution(Attribution):
    """Its parts are the chunks, of which a stage's program has only its own."""

    def __init__(self, step: LoweredStep, chunks: Chunks, stage: int) -> None:
        super().__init__(step, range(len(chunks.first_spans)))
        self._sections = [PartPhase(*each) for each in chunks.work_of(stage, step.workload.trains)]
        self.first_part, self.readers = stage, {}
        self.of_calls = self._by_section([*step.program.calls()])
        self.of_operators = self._by_section([*step.problem.use_def.ops])

    def _by_section(self, calls: Sequence[fx.Node]) -> dict[fx.Node, PartPhase]:
        """The opening counts as part of the first section, and the closing of the last."""
        found, index = {}, -1
        for node in calls:
            found[node] = self._sections[min(max(index, 0), len(self._sections) - 1)]
            index += node.target is pipeline_ops.pause
        return found
