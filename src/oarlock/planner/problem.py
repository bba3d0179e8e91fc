"""What is to be planned, and which options that leaves each operator."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from oarlock.graph import pipeline_ops
from oarlock.graph.program import Program, Role, type_of
from oarlock.spmd.flow import Flow, Value, kept_as
from oarlock.spmd.placement import (
    PARTIAL,
    REPLICATED,
    Cut,
    Placement,
    Placements,
    Seat,
    are_apart,
    cut_of,
    is_chunked,
    replaced,
)
from oarlock.spmd.rules.rule import Option
from oarlock.spmd.sharding import Residence, Sharding, row_update

Axes = Sequence[Mapping[str, Option]]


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
    flow: Flow
    device: torch.device
    optimizer: OptimizerTraits
    mesh: tuple[int, ...]
    #: By node: the layouts that the user has asked for, or in which a batch arrives.
    pins: Mapping[str, Placements] = field(default_factory=dict)
    #: By key: where an earlier plan has put the model's tensors.
    settled: Mapping[str, Residence] = field(default_factory=dict)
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
        inputs = [x for x in self.flow.inputs if x.meta["role"] is Role.BATCH and type_of(x).shape]
        rows = rows_of(self.flow.program)
        shares: list[Any] = [node for node in self.flow.ops if node.target is pipeline_ops.share]
        shares = [each for each in shares if each.kwargs["tensor"] in inputs] or shares
        return [(each, each.kwargs["dim"], each.kwargs["groups"]) for each in shares] or [
            (each, 0, 1) for each in inputs if type_of(each).shape[0] == rows
        ]

    def keeps_buffers(self, sharding: Sharding) -> bool:
        """Not where memory is tight, nor where one pass's gradients must outlast the next."""
        return self.device.type == "cpu" and not (sharding.regather or self.optimizer.accumulates)

    def replicated(self) -> list[dict[str, Option]]:
        """A start for each axis, in which only what is fixed is cut."""
        axes = []
        for axis in range(len(self.mesh)):
            options = {node.name: self.flow.replicated(node) for node in self.flow.nodes}
            for node in self.flow.nodes:
                options[node.name] = self._fixed(node, axis) or options[node.name]
            axes.append(options)
        return axes

    def cuts(self, node: fx.Node, dims: Iterable[int], axis: int, axes: Axes) -> Iterator[Cut]:
        """Those of an input's dims: plain, or within the cut that another axis makes."""
        shape, others = type_of(node).shape, [x for index, x in enumerate(axes) if index != axis]
        theirs = [each[node.name].inputs[0] for each in others]
        for user, slot in self.flow.uses.get((node, 0), ()):
            theirs += [each[user.name].inputs[slot] for each in others]
        for dim in dims:
            nested = {x.groups * x.units for x in theirs if isinstance(x, Cut) and x.dim == dim}
            for groups in sorted({1, *nested}):
                if cut := cut_of(dim, shape[dim], self.mesh[axis], groups):
                    yield cut

    def choices(
        self, seeds: Iterable[tuple[Value, Cut]], axis: int, axes: Axes
    ) -> dict[fx.Node, list[Option]]:
        """Each node's options on one axis, given those of the others. Replicating comes first."""
        flow, others = self.flow, [each for index, each in enumerate(axes) if index != axis]
        spread, choices = flow.spread(seeds), {}
        may_be_partial: set[Value] = set()
        for node in flow.ops:
            options = [flow.replicated(node)]
            for each in spread[node]:
                pairs = (zip(each.slots, other[node.name].slots, strict=True) for other in others)
                options += [each] * all(are_apart(*pair) for slots in pairs for pair in slots)
            for each in flow.partials(node):
                pairs_ = zip(flow.reads[node], each.inputs, strict=True)
                options += [each] * any(x is PARTIAL and v in may_be_partial for v, x in pairs_)
            choices[node] = [fixed] if (fixed := self._fixed(node, axis)) else options
            for each in choices[node]:
                may_be_partial.update((node, i) for i, x in enumerate(each.outputs) if x is PARTIAL)
        for node in flow.inputs:
            choices[node] = self.residences(node, axis, axes, choices)
        return choices

    def _fixed(self, node: fx.Node, axis: int) -> Option | None:
        if residence := self.settled.get(node.meta.get("key", "")):
            return kept_as(residence.stored[axis], residence.updated[axis])
        if (pin := self.pins.get(node.name)) is None:
            return None
        if node.op != "placeholder":
            return Option((pin[axis],), (pin[axis],))
        return kept_as(pin[axis], pin[axis] if self.optimizer.is_elementwise else REPLICATED)

    def residences(
        self, node: fx.Node, axis: int, axes: Axes, choices: Mapping[fx.Node, list[Option]]
    ) -> list[Option]:
        """An input's options, from those that hold the most to those that hold the least."""
        fixed, key = self._fixed(node, axis), node.meta["key"]
        if node.meta["role"] is not Role.PARAMETER or key in self.settled or key in self.kept_whole:
            return [fixed or self.flow.replicated(node)]
        if fixed and fixed.outputs[0] is not REPLICATED:
            return [fixed]
        stage, shape = self.stage * (axis in self.zero_axes), type_of(node).shape
        cuts = list(self.cuts(node, range(len(shape)), axis, axes))
        for user, slot in self.flow.uses.get((node, 0), ()):
            cuts += [x for each in choices.get(user, ()) if isinstance(x := each.inputs[slot], Cut)]
        cuts = [each for each in dict.fromkeys(cuts) if can_be_stored(each, shape, self.mesh[axis])]
        is_trained, elementwise = key in self.optimizer.state, self.optimizer.is_elementwise
        tiers = [
            [kept_as(REPLICATED, REPLICATED)],
            [kept_as(REPLICATED, each) for each in cuts if is_trained and elementwise],
            [kept_as(x, x if elementwise else REPLICATED) for x in cuts if stage == 3 or not fixed],
        ]
        tiers = [[x for x in tier if self._is_workable(node, x, axis, axes)] for tier in tiers]
        if axis in self.tensor_axes:
            return tiers[0] * (len(shape) < 2 or not tiers[2]) + tiers[2] or [axes[axis][node.name]]
        if stage:
            return (stage == 3 and tiers[2]) or tiers[1] or tiers[0] or [axes[axis][node.name]]
        return [each for tier in tiers for each in tier] or [axes[axis][node.name]]

    def _is_workable(self, node: fx.Node, option: Option, axis: int, axes: Axes) -> bool:
        updated, stored = zip(*(each[node.name].inputs for each in axes), strict=True)
        new = Residence(
            replaced(stored, axis, option.inputs[1]), replaced(updated, axis, option.inputs[0])
        )
        if not all(map(nest_plainly, new)):
            return False
        if new.stored == new.updated or not self.optimizer.is_elementwise:
            return True
        return row_update(type_of(node), new, Seat.first(self.mesh)) is not None


def rows_of(program: Program) -> int:
    """Those of the batch's largest tensor."""
    types = (type_of(x) for x in program.inputs.values() if x.meta["role"] is Role.BATCH)
    largest = max((each for each in types if each.shape), key=lambda x: x.numel, default=None)
    return largest.shape[0] if largest else 0


def nest_plainly(placements: Placements) -> bool:
    """Whether a dim that is cut twice is cut into plain runs. DTensor gathers no other rightly."""
    cuts = sorted((x for x in placements if isinstance(x, Cut)), key=lambda x: (x.dim, x.groups))
    runs = ([*each] for _, each in itertools.groupby(cuts, lambda x: x.dim))
    return all(
        run[0].groups == 1 and inner.groups == outer.groups * outer.units
        for run in runs
        for outer, inner in itertools.pairwise(run)
    )


def can_be_stored(placement: Placement, shape: Sequence[int], ranks: int) -> bool:
    """Whether a DTensor can describe it."""
    if not isinstance(placement, Cut):
        return placement is REPLICATED
    if placement.dim >= len(shape) or not placement.fits(shape[placement.dim]):
        return False
    is_plain = placement.groups == 1 and placement.units == shape[placement.dim]
    return placement.units == ranks or (is_plain and is_chunked(placement.units, ranks))
