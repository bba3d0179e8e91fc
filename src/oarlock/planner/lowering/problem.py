"""What is to be planned, and which options that leaves each operator."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import InputRole, Program, Value, meta_of, type_of
from oarlock.spmd.placement import (
    PARTIAL,
    REPLICATED,
    GroupedShard,
    MeshCoordinate,
    Placement,
    Placements,
    are_compatible,
    finest_shard,
    is_chunked,
    replaced,
)
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.sharding import ParameterSharding, ProgramSharding, row_update
from oarlock.spmd.use_def import UseDefGraph, input_strategy

Axes = Sequence[Mapping[str, OperatorStrategy]]


@dataclass(frozen=True)
class OptimizerTraits:
    #: For each trained parameter, its state's size in multiples of its own.
    state: Mapping[str, float] = field(default_factory=dict)
    #: Whether it can update a shard without the rest.
    is_elementwise: bool = True
    #: Whether it makes no temporary tensors.
    is_fused: bool = True
    accumulates: bool = False


@dataclass(frozen=True)
class Problem:
    use_def: UseDefGraph
    device: torch.device
    optimizer: OptimizerTraits
    mesh: tuple[int, ...]
    #: By node: the layouts that the user has asked for, or in which a batch arrives.
    pins: Mapping[str, Placements] = field(default_factory=dict)
    #: By key: where an earlier plan has put the model's tensors.
    settled: Mapping[str, ParameterSharding] = field(default_factory=dict)
    #: The keys of parameters that cannot be replaced by shards, as no module holds them.
    kept_whole: tuple[str, ...] = ()
    #: A ZeRO stage that the user has asked for, and the axes that it applies to.
    stage: int = 0
    zero_axes: tuple[int, ...] = ()
    #: The axes along which matrices are cut, and used where they lie.
    tensor_axes: tuple[int, ...] = ()
    #: By node, if not once: how often it runs for each run of the program.
    times: Mapping[str, float] = field(default_factory=dict)
    #: Pairs of values that must be placed alike.
    twins: Sequence[tuple[Value, Value]] = ()
    #: Whether the operators between products are compiled into single kernels.
    fuses: bool = False

    def batch(self) -> list[tuple[fx.Node, int, int]]:
        """Where the rows of the batch come in, with their dim and its groups."""
        inputs = [
            x
            for x in self.use_def.inputs
            if meta_of(x).role is InputRole.BATCH and type_of(x).shape
        ]
        rows = rows_of(self.use_def.program)
        shares: list[Any] = [node for node in self.use_def.ops if node.target is pipeline_ops.share]
        shares = [each for each in shares if each.kwargs["tensor"] in inputs] or shares
        return [(each, each.kwargs["dim"], each.kwargs["groups"]) for each in shares] or [
            (each, 0, 1) for each in inputs if type_of(each).shape[0] == rows
        ]

    def keeps_buffers(self, sharding: ProgramSharding) -> bool:
        """Not where memory is tight, nor where one pass's gradients must outlast the next."""
        return self.device.type == "cpu" and not (sharding.regather or self.optimizer.accumulates)

    def replicated(self) -> list[dict[str, OperatorStrategy]]:
        """A start for each axis, in which only what is fixed is cut."""
        axes = []
        for axis in range(len(self.mesh)):
            strategies = {node.name: self.use_def.replicated(node) for node in self.use_def.nodes}
            for node in self.use_def.nodes:
                strategies[node.name] = self._fixed(node, axis) or strategies[node.name]
            axes.append(strategies)
        return axes

    def shards(
        self, node: fx.Node, dims: Iterable[int], axis: int, axes: Axes
    ) -> Iterator[GroupedShard]:
        """Those of an input's dims: plain, or within the cut that another axis makes."""
        shape, others = type_of(node).shape, [x for index, x in enumerate(axes) if index != axis]
        theirs = [each[node.name].inputs[0] for each in others]
        for user, slot in self.use_def.uses.get((node, 0), ()):
            theirs += [each[user.name].inputs[slot] for each in others]
        for dim in dims:
            nested = {
                x.groups * x.units for x in theirs if isinstance(x, GroupedShard) and x.dim == dim
            }
            for groups in sorted({1, *nested}):
                if shard := finest_shard(dim, shape[dim], self.mesh[axis], groups):
                    yield shard

    def choices(
        self, seeds: Iterable[tuple[Value, GroupedShard]], axis: int, axes: Axes
    ) -> dict[fx.Node, list[OperatorStrategy]]:
        """Each node's options on one axis, given those of the others. Replicating comes first."""
        use_def, others = self.use_def, [each for index, each in enumerate(axes) if index != axis]
        spread, choices = use_def.propagate(seeds), {}
        may_be_partial: set[Value] = set()
        for node in use_def.ops:
            strategies = [use_def.replicated(node)]
            for each in spread[node]:
                pairs = (zip(each.slots, other[node.name].slots, strict=True) for other in others)
                strategies += [each] * all(
                    are_compatible(*pair) for slots in pairs for pair in slots
                )
            for each in use_def.partials(node):
                pairs_ = zip(use_def.reads[node], each.inputs, strict=True)
                strategies += [each] * any(x is PARTIAL and v in may_be_partial for v, x in pairs_)
            choices[node] = [fixed] if (fixed := self._fixed(node, axis)) else strategies
            for each in choices[node]:
                may_be_partial.update((node, i) for i, x in enumerate(each.outputs) if x is PARTIAL)
        for node in use_def.inputs:
            choices[node] = self.parameter_shardings(node, axis, axes, choices)
        return choices

    def _fixed(self, node: fx.Node, axis: int) -> OperatorStrategy | None:
        if parameter_sharding := self.settled.get(meta_of(node).key):
            return input_strategy(parameter_sharding.stored[axis], parameter_sharding.updated[axis])
        if (pin := self.pins.get(node.name)) is None:
            return None
        if node.op != "placeholder":
            return OperatorStrategy((pin[axis],), (pin[axis],))
        return input_strategy(pin[axis], pin[axis] if self.optimizer.is_elementwise else REPLICATED)

    def parameter_shardings(
        self,
        node: fx.Node,
        axis: int,
        axes: Axes,
        choices: Mapping[fx.Node, list[OperatorStrategy]],
    ) -> list[OperatorStrategy]:
        """An input's options, from those that hold the most to those that hold the least."""
        fixed, key = self._fixed(node, axis), meta_of(node).key
        if (
            meta_of(node).role is not InputRole.PARAMETER
            or key in self.settled
            or key in self.kept_whole
        ):
            return [fixed or self.use_def.replicated(node)]
        if fixed and fixed.outputs[0] is not REPLICATED:
            return [fixed]
        stage, shape = self.stage * (axis in self.zero_axes), type_of(node).shape
        shards = list(self.shards(node, range(len(shape)), axis, axes))
        for user, slot in self.use_def.uses.get((node, 0), ()):
            shards += [
                x
                for each in choices.get(user, ())
                if isinstance(x := each.inputs[slot], GroupedShard)
            ]
        shards = [
            each for each in dict.fromkeys(shards) if can_be_stored(each, shape, self.mesh[axis])
        ]
        is_trained, elementwise = key in self.optimizer.state, self.optimizer.is_elementwise
        tiers = [
            [input_strategy(REPLICATED, REPLICATED)],
            [input_strategy(REPLICATED, each) for each in shards if is_trained and elementwise],
            [
                input_strategy(x, x if elementwise else REPLICATED)
                for x in shards
                if stage == 3 or not fixed
            ],
        ]
        tiers = [[x for x in tier if self._is_workable(node, x, axis, axes)] for tier in tiers]
        if axis in self.tensor_axes:
            return tiers[0] * (len(shape) < 2 or not tiers[2]) + tiers[2] or [axes[axis][node.name]]
        if stage:
            return (stage == 3 and tiers[2]) or tiers[1] or tiers[0] or [axes[axis][node.name]]
        return [each for tier in tiers for each in tier] or [axes[axis][node.name]]

    def _is_workable(
        self, node: fx.Node, strategy: OperatorStrategy, axis: int, axes: Axes
    ) -> bool:
        updated, stored = zip(*(each[node.name].inputs for each in axes), strict=True)
        new = ParameterSharding(
            replaced(stored, axis, strategy.inputs[1]), replaced(updated, axis, strategy.inputs[0])
        )
        if not all(map(nest_plainly, new)):
            return False
        if new.stored == new.updated or not self.optimizer.is_elementwise:
            return True
        return row_update(type_of(node), new, MeshCoordinate.first(self.mesh)) is not None


def rows_of(program: Program) -> int:
    """Those of the batch's largest tensor."""
    types = (type_of(x) for x in program.inputs.values() if meta_of(x).role is InputRole.BATCH)
    largest = max((each for each in types if each.shape), key=lambda x: x.numel, default=None)
    return largest.shape[0] if largest else 0


def nest_plainly(placements: Placements) -> bool:
    """Whether a dim that is cut twice is cut into plain runs. DTensor gathers no other rightly."""
    shards = sorted(
        (x for x in placements if isinstance(x, GroupedShard)), key=lambda x: (x.dim, x.groups)
    )
    runs = ([*each] for _, each in itertools.groupby(shards, lambda x: x.dim))
    return all(
        run[0].groups == 1 and inner.groups == outer.groups * outer.units
        for run in runs
        for outer, inner in itertools.pairwise(run)
    )


def can_be_stored(placement: Placement, shape: Sequence[int], ranks: int) -> bool:
    """Whether a DTensor can describe it."""
    if not isinstance(placement, GroupedShard):
        return placement is REPLICATED
    if placement.dim >= len(shape) or not placement.fits(shape[placement.dim]):
        return False
    is_plain = placement.groups == 1 and placement.units == shape[placement.dim]
    return placement.units == ranks or (is_plain and is_chunked(placement.units, ranks))
