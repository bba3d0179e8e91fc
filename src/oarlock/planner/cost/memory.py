"""The memory model follows the lifetime of every tensor in a rank's partitioned program.

The bytes in use at each call are split into what the layers keep and what that call needs besides.
For one stage with one micro-batch, the parts add up to exactly the program's own peak. For a
pipeline, each stage counts its own layers, once for each micro-batch that it has in flight.

All sizes may be symbolic, so that the peak can be worked out for any batch. NumPy would turn a bare
symbol into a number, so one is put in an array before it is added to another.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from oarlock.cluster.routes import Matrix
from oarlock.graph.analysis import memory
from oarlock.graph.kernels import linear_loss, onednn, pipeline_ops
from oarlock.graph.program import (
    InputRole,
    RunsOn,
    TensorType,
    Value,
    meta_of,
    operands,
    origin_of,
    role_of,
    runs_on,
    type_of,
)
from oarlock.planner.cost.attribution import Attribution
from oarlock.planner.flops import CONVOLUTIONS
from oarlock.planner.lowering.lower import LoweredStep
from oarlock.spmd import collectives
from oarlock.spmd.graph_resharder import is_weight
from oarlock.spmd.passes.precision import kept_copies
from oarlock.spmd.pipeline.schedules import PipelineSchedule
from oarlock.spmd.pipeline.stages import free_nodes
from oarlock.spmd.placement import MeshCoordinate, Placements
from oarlock.spmd.rules.rule import Op
from oarlock.spmd.use_def import type_of_value

aten = torch.ops.aten
#: The elements of these views may not lie in order.
_STRIDED_VIEWS = (aten.permute.default, aten.select.int, aten.slice.Tensor, aten.expand.default)
#: This stands in `excess` for a layer that has no call in some pass.
_NEVER = -(2**62)


class StageMemory(NamedTuple):
    """This is the memory of a stage's fullest rank, in bytes."""

    #: These are held throughout the step, by kind.
    resident: dict[str, Any]
    #: For each moment that may be the peak: everything else, and the gradients among that.
    transient: Matrix
    gradients: Matrix

    @property
    def totals(self) -> Matrix:
        resident = np.array([sum(self.resident.values())], self.transient.dtype)
        return np.array(self.transient + resident)

    def at_peak(self) -> dict[str, int]:
        moment = self.transient.argmax()
        transient = int(self.transient[moment])
        gradients = min(int(self.gradients[moment]), transient)
        kinds = {kind: int(each) for kind, each in self.resident.items()}
        kinds["gradients"] += gradients
        kinds["activations"] += transient - gradients
        return kinds


@dataclass(frozen=True)
class MemoryProfile:
    """It holds one rank's bytes. The last dim of each array runs over the model's layers."""

    #: Every stage holds the batch and the buffers throughout the step.
    inputs: int
    #: Each micro-batch keeps these for the backward of many layers, as it does an attention mask.
    shared: int
    #: The step's results have so many bytes.
    results: int
    #: For forward and for backward, these are what a layer's calls need besides all the rest.
    #: There are several only if it depends on the batch's sizes which of them is the largest.
    excess: Matrix

    #: These are held throughout the step: the weights with their working copies, the optimizer's
    #: state, the memory in which gradients are summed, and anything else.
    parameters: Matrix
    optimizer: Matrix
    sums: Matrix
    lasting: Matrix
    #: A stage must also hold a copy of each tied weight that belongs to an earlier layer.
    borrowed: Matrix
    #: Forward keeps these for backward, for each micro-batch.
    kept: Matrix
    #: Backward allocates these gradients, which then stay until the update.
    gradients: Matrix
    #: The values that the layer takes in from those before it have so many bytes.
    crossing: Matrix
    #: The optimizer updates so many bytes, and at most so many in one tensor.
    updated: Matrix
    largest: Matrix
    #: The update needs so many bytes for gradients in another dtype and, if the optimizer is not
    #: elementwise, for the weights that it gathers.
    gathered: Matrix

    def stages(
        self, step: LoweredStep, schedule: PipelineSchedule, starts: Sequence[int]
    ) -> list[StageMemory]:
        """Return the memory of each stage, given the first layer of each chunk."""
        chunks = [*itertools.starmap(slice, itertools.pairwise([*starts, len(self.kept)]))]
        return [
            self._stage(step, chunks[stage :: schedule.stages], schedule.in_flight(stage), schedule)
            for stage in range(schedule.stages)
        ]

    def _stage(
        self,
        step: LoweredStep,
        chunks: Sequence[slice],
        in_flight: Sequence[int],
        schedule: PipelineSchedule,
    ) -> StageMemory:
        own = [(x, count) for x, count in zip(chunks, in_flight, strict=True) if x.stop > x.start]
        layers = np.concatenate([np.arange(x.start, x.stop) for x in chunks])
        held = sum(count * (self.kept[x].sum() + self.shared) for x, count in own)
        if schedule.stages > 1:  # one message arrives while another is being sent
            held += 2 * max((self.crossing[x.start] for x, _ in own), default=0)
        # While a layer runs, those after it in its chunk hold nothing of that micro-batch.
        later = np.concatenate([_from_the_end(self.kept[x]) - self.kept[x] for x in chunks])
        in_use = self.excess[..., layers] - later + np.array([held], later.dtype)
        made = np.zeros_like(in_use)
        made[1] = _from_the_end(self.gradients[layers])
        total = self.gradients[layers].sum()
        updating = self.results + total + self._update_temporaries(step, layers)
        borrowed = self.borrowed[layers].sum() if schedule.stages > 1 else 0
        resident = {
            "parameters": self.parameters[layers].sum() + borrowed,
            "gradients": self.sums[layers].sum(),
            "optimizer": self.optimizer[layers].sum(),
            "activations": self.lasting[layers].sum() + self.inputs,
        }
        transient = np.append(in_use + made, np.array([updating], in_use.dtype))
        return StageMemory(resident, transient, np.append(made, total))

    def _update_temporaries(self, step: LoweredStep, layers: Any) -> Any:
        """On a GPU, an optimizer that is not fused works on all parameters at once."""
        workload, updated = step.workload, self.updated[layers].sum()
        temporaries = 2 * self.largest[layers].max(initial=0)
        if workload.optimizer.is_fused or workload.device.type == "cuda":
            temporaries = 0 if workload.optimizer.is_fused else updated
        bucket = min(step.sharding.bucket_bytes, updated)
        return self.gathered[layers].sum() + max(temporaries, bucket)


def memory_profile(attribution: Attribution) -> MemoryProfile:
    return _MemoryProfiler(attribution).run()


def local_bytes(step: LoweredStep, type: TensorType, placements: Placements) -> int:
    """Return the bytes that the fullest rank holds of a tensor."""
    shape = MeshCoordinate.first(step.problem.mesh).shape(type.shape, placements)
    return math.prod(shape) * type.dtype.itemsize


class _MemoryProfiler:
    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._step = attribution, attribution.step
        self._owner = memory.owners(self._step.program)
        self._sizes: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(int))
        self._inputs = self._shared = 0
        # What the first micro-batch makes lasts for the step, as do the sums over several.
        lasting = (RunsOn.FIRST, RunsOn.LAST)[: 1 + (self._step.config.micro_batches > 1)]
        self._resident = {node for node in attribution.of_calls if runs_on(node) in lasting}
        self._free = free_nodes(self._step.problem.use_def.program, attribution.readers)

    def run(self) -> MemoryProfile:
        self._add_inputs()
        self._add_values()
        self._add_gradients()
        self._add_crossings()
        excess, results = self._excess()
        names = (x.name for x in fields(MemoryProfile) if x.type is Matrix and x.name != "excess")
        arrays = {name: self._attribution.array(self._sizes[name]) for name in names}
        return MemoryProfile(self._inputs, self._shared, results, excess, **arrays)

    def _add_inputs(self) -> None:
        step, sizes, traits = self._step, self._sizes, self._step.workload.optimizer
        for key, copy in kept_copies(step.program).items():
            sizes["parameters"][self._attribution.of_parameter(key)] += type_of(copy).nbytes
        for node in step.problem.use_def.inputs:
            shardings, key = step.sharding.parameter_sharding(node), meta_of(node).key
            stored, updated = (local_bytes(step, type_of(node), each) for each in shardings)
            if role_of(node) is not InputRole.PARAMETER:
                self._inputs += stored
                continue
            sizes["parameters"][layer := self._attribution.of_parameter(key)] += stored
            copies = (x for x in node.users if meta_of(x).is_working_copy)
            cast = sum(local_bytes(step, type_of(each), shardings.stored) for each in copies)
            for reader in self._attribution.readers.get(key, [])[1:]:
                sizes["borrowed"][reader] += stored + cast
            taken = updated * (1 + (key in traits.with_masters))  # the gradient, for the update
            if key in traits.state:
                sizes["optimizer"][layer] += int(updated * traits.state[key])
                sizes["sums"][layer] += taken * traits.accumulates
            if gradient := step.program.outputs.gradients.get(key):
                sizes["updated"][layer] += taken
                sizes["largest"][layer] = max(sizes["largest"][layer], taken)
                sizes["gathered"][layer] += updated * (updated > stored)
                width = type_of(node).dtype.itemsize * taken // max(updated, 1)
                sizes["gathered"][layer] += taken * (type_of(gradient).dtype.itemsize != width)

    def _add_values(self) -> None:
        layer_of, owner = self._attribution.of_calls, self._owner
        readers: dict[fx.Node, set[int]] = defaultdict(set)
        outlasts_first: set[fx.Node] = set()
        for node, layer in layer_of.items():
            for buffer in (owner[each] for each in node.all_input_nodes):
                readers[buffer].update([layer] * meta_of(node).backward)
                outlasts_first.update([buffer] * (runs_on(node) is not RunsOn.FIRST))
        for buffer in set(owner.values()):
            maker = origin_of(buffer)[0]
            if maker not in layer_of or not isinstance(meta_of(buffer).type, TensorType):
                continue
            nbytes = type_of(buffer).nbytes
            if maker in self._resident:
                if runs_on(maker) is RunsOn.LAST or buffer in outlasts_first:
                    self._add_resident(buffer, nbytes)
            elif readers[buffer] and not meta_of(maker).backward:
                if len(readers[buffer]) > 1 and self._is_from_data(maker):
                    self._shared += nbytes
                else:
                    self._sizes["kept"][max(readers[buffer])] += nbytes

    def _add_resident(self, buffer: fx.Node, nbytes: int) -> None:
        attribution, maker, value = self._attribution, origin_of(buffer)[0], _origin(buffer)
        layer = attribution.of_value(value) if value else attribution.of_calls[maker]
        if value and is_weight(value):
            self._sizes["parameters"][layer] += nbytes
        elif not (value and value[0] in self._step.gradient_paths.operators):
            self._sizes["lasting"][layer] += nbytes
        elif maker.target is pipeline_ops.accumulate:  # what follows from a sum takes its place
            self._sizes["sums"][layer] += nbytes

    def _add_gradients(self) -> None:
        for key, gradient in self._step.program.outputs.gradients.items():
            if origin_of(buffer := self._owner[gradient])[0] not in self._resident:
                kind = "sums" if buffer.op == "placeholder" else "gradients"
                self._sizes[kind][self._attribution.of_parameter(key)] += type_of(buffer).nbytes

    def _add_crossings(self) -> None:
        step, index_of = self._step, self._attribution.layers.index_of
        use_def = step.problem.use_def
        for value, uses in use_def.uses.items() if step.config.schedule else ():
            node = value[0]
            if node in use_def.ops and node not in self._free and not meta_of(node).backward:
                last = max((index_of(x.node) for x in uses if x.node in use_def.ops), default=0)
                for layer in range(index_of(node) + 1, last + 1):
                    sent = local_bytes(step, type_of_value(value), step.sharding.of_value(value))
                    self._sizes["crossing"][layer] += sent

    def _excess(self) -> tuple[Matrix, int]:
        """Return what each call needs beyond the layers' shares, and the bytes of the results."""
        attribution, count = self._attribution, len(self._attribution.layers.names)
        kept = [*itertools.accumulate(self._sizes["kept"][each] for each in range(count))]
        made = [*itertools.accumulate(self._sizes["gradients"][x] for x in range(count)[::-1])]
        needs: dict[tuple[bool, int], set[int]] = defaultdict(set)
        *calls, (_, at_the_end) = memory.bytes_in_use(self._step.program, besides=self._resident)
        for node, nbytes in calls:
            where = meta_of(node).backward, attribution.of_calls[node]
            needs[where].add(nbytes + _workspace(self._step.workload.device, node))
        excess = np.full((2, max([1, *map(len, needs.values())]), count), _NEVER, attribution.dtype)
        for (backward, layer), sizes in needs.items():
            accounted = kept[layer] + self._shared + made[~layer] * backward
            excess[int(backward), : len(sizes), layer] = [each - accounted for each in sizes]
        if attribution.dtype is float:
            excess = excess.max(1, keepdims=True)
        return excess[..., attribution.representatives], at_the_end - made[-1]

    def _is_from_data(self, node: fx.Node) -> bool:
        origin = meta_of(node).origin
        return origin in self._free and not meta_of(origin).is_working_copy


def _from_the_end(values: Matrix) -> Matrix:
    """Return each entry plus all that follow it."""
    return values[::-1].cumsum()[::-1]


def _origin(buffer: fx.Node) -> Value | None:
    """Return the value of the unpartitioned program of which a buffer is this rank's part."""
    maker, index = origin_of(buffer)
    meta = meta_of(maker.all_input_nodes[0] if maker.target is collectives.wait else maker)
    if meta.resharding:
        return meta.resharding.values[index]
    return (meta.origin, index) if meta.origin else None


def _workspace(device: torch.device, node: fx.Node) -> int:
    """Return a call's temporary bytes. oneDNN's count on any CPU, so that a plan fits on all."""
    if node.target is linear_loss.linear_cross_entropy:
        op = Op(node)
        hidden, weight = op.type("hidden"), op.type("weight")
        return linear_loss.workspace(hidden, weight, op["classes"], device.type == "cpu")
    if device.type != "cpu":
        return 0
    if node.target in (aten.mm.default, aten.addmm.default):
        named = dict(operands(node))
        left, right = named.get("mat1") or named["self"], named["mat2"]
        copies = "out" in node.kwargs or left.target in _STRIDED_VIEWS
        return onednn.workspace(type_of(left), type_of(right)) * copies
    if node.target not in CONVOLUTIONS:
        return 0
    # A convolution's tensors are copied into a layout of its own, and in backward some twice.
    op = Op(node)
    tensors = sum(each.nbytes for each in op.types if each)
    return tensors + 2 * op.type("weight").nbytes * ("grad_output" in op.names)
