"""`Workload`: a captured step with what planning must know of it, and its micro-batch versions."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from oarlock.base.dtypes import dtype_name
from oarlock.graph.analysis.layers import Layers, enclosing
from oarlock.graph.program import InputRole, Program, meta_of, type_of
from oarlock.parallel.zero.sharding import is_series
from oarlock.planner.cost.operators import flops
from oarlock.planner.lowering.data_parallel import data_parallel
from oarlock.planner.lowering.problem import OptimizerTraits, Problem, rows_of
from oarlock.planner.plans import Plan, Recompute
from oarlock.spmd.passes import recompute
from oarlock.spmd.pipeline.micro_batches import (
    MicroBatchedStep,
    SampleMixingError,
    in_micro_batches,
    with_separable_sums,
)
from oarlock.spmd.placement import Placements
from oarlock.spmd.use_def import UseDefGraph


def repeated_layers(model: nn.Module) -> list[str]:
    """The members of the outermost series of like layers."""
    found: dict[str, None] = {}
    for name, module in model.named_modules():
        if enclosing(name, found) is None and is_series(module):
            found |= {f"{name}.{x}".removeprefix("."): None for x, _ in module.named_children()}
    return list(found)


def recomputable_layers(model: nn.Module) -> list[str]:
    return repeated_layers(model) or [name for name, _ in model.named_children()]


def micro_batches_in(samples: int, most_samples: int) -> int:
    """The fewest that have no more samples than that. They differ by at most one."""
    return max(-(-samples // max(most_samples, 1)), 1)


@dataclass(frozen=True, eq=False)
class Workload:
    program: Program
    device: torch.device
    optimizer: OptimizerTraits
    #: The modules that are not cut across stages, and those that may be recomputed.
    kept_together: Collection[str] = ()
    recomputable: Collection[str] = ()
    kept_whole: tuple[str, ...] = ()
    fuses: bool = False
    #: The user's annotations, for any version of the program on a mesh of that shape.
    pins: Callable[[UseDefGraph, Sequence[int]], Mapping[str, Placements]] = lambda *_: {}
    #: If only the first of a series of layers were captured: for each of those, the layers that
    #: come in its turn, each with the captured one that is like it.
    stand_ins: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)
    _micro_steps: dict[int, MicroBatchedStep] = field(default_factory=dict, init=False, repr=False)
    _flows: dict[tuple[int, str], UseDefGraph] = field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def use_def(self) -> UseDefGraph:
        return UseDefGraph(self.program)

    @property
    def rows(self) -> int:
        return int(rows_of(self.program))

    @functools.cached_property
    def batch_elements(self) -> int:
        inputs = (
            each for each in self.program.inputs.values() if meta_of(each).role is InputRole.BATCH
        )
        return int(sum(type_of(each).numel for each in inputs))

    @property
    def trains(self) -> bool:
        return bool(self.program.outputs.gradients)

    @functools.cached_property
    def layers(self) -> Layers:
        return Layers.of(self.program, self.kept_together)

    def layers_for(self, chunks: int) -> Layers:
        """If the usual layers are too few, any module with weights is one."""
        is_enough = self.stand_ins or len(self.layers.names) >= chunks
        return self.layers if is_enough else self._finest_layers

    @functools.cached_property
    def _finest_layers(self) -> Layers:
        return Layers.of(self.program, ())

    def all_layers(self, layers: Layers) -> list[tuple[str, int]]:
        """The model's layers in order, each with the index of the captured one that is like it."""
        index = {name: number for number, name in enumerate(layers.names)}
        return [
            (real, number if real == name else index[like])
            for number, name in enumerate(layers.names)
            for real, like in self.stand_ins.get(name, [(name, name)])
        ]

    @functools.cached_property
    def repeats(self) -> list[int]:
        """How many of the model's layers each captured one stands for."""
        likes = [like for _, like in self.all_layers(self.layers)]
        return [likes.count(number) for number in range(len(self.layers.names))]

    @functools.cached_property
    def flops(self) -> float:
        counted = (x for x in self.use_def.ops.items() if not meta_of(x[0]).recomputes)
        return sum(flops(op) * self.repeats[self.layers.index_of(node)] for node, op in counted)

    @functools.cached_property
    def dtype(self) -> str | None:
        """That of its largest product."""
        op = max(self.use_def.ops.values(), key=flops, default=None)
        return dtype_name(op.type().dtype) if op and flops(op) and op.types[op.index(0)] else None

    def problem(self, use_def: UseDefGraph, mesh: Sequence[int]) -> Problem:
        given = use_def, self.device, self.optimizer, tuple(mesh), self.pins(use_def, mesh)
        return Problem(*given, kept_whole=self.kept_whole, fuses=self.fuses)

    def count_for(self, most_rows: int) -> int:
        return micro_batches_in(self.rows, most_rows)

    def splits_exactly(self, count: int) -> bool:
        try:
            return self._micro_step(count).is_exact
        except SampleMixingError:
            return False

    def in_micro_batches(self, count: int, mode: Recompute = "none") -> UseDefGraph:
        """The versions with recomputation keep the names of the one without.

        The program is that of the first and largest. If `count` is a symbol, it is that of any.
        """
        if (count, mode) not in self._flows:
            program = self._micro_step(count).program
            if mode != "none":
                program = program.copy()
                recompute.recompute(program, self.recomputable, mode == "selective")
            self._flows[count, mode] = UseDefGraph(program)
        return self._flows[count, mode]

    def flow_under(self, plan: Plan) -> UseDefGraph:
        """The program that the plan's operators are for."""
        pipeline = plan.pipeline
        return (
            self.in_micro_batches(pipeline.micro_batches, pipeline.recompute)
            if pipeline
            else self.use_def
        )

    def _micro_step(self, count: int) -> MicroBatchedStep:
        if count not in self._micro_steps:
            (options,) = data_parallel(
                Problem(self._separable, self.device, self.optimizer, (count,))
            )
            self._micro_steps[count] = in_micro_batches(self._separable, options, count)
        return self._micro_steps[count]

    @functools.cached_property
    def _separable(self) -> UseDefGraph:
        return UseDefGraph(with_separable_sums(self.program))
