"""Picks every node's option on one axis, given the others, by an integer program.

A class of tied nodes has a binary for each option. An edge has a flow from each placement that its
producer may give to each that its consumer may want. Consumers pay for a conversion once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.program import InputRole, Value, is_item, meta_of, origin_of, type_of
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.lowering.problem import Axes
from oarlock.planner.search.linear import LinearProgram
from oarlock.planner.search.ties import classes_of
from oarlock.spmd.collectives import UNBUCKETED_FRACTION
from oarlock.spmd.passes.recompute import weights_in
from oarlock.spmd.placement import (
    REPLICATED,
    GroupedShard,
    Placement,
    Placements,
    moves_between,
    replaced,
)
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.use_def import ValueUse, type_of_value

# How much a value that lives briefly adds to the peak, against one that is kept for backward.
_TRANSIENT = 0.05
# Not infinite, for an operator may have no way to use a weight that is cut.
_BARRED = 100


class AxisSolver:
    def __init__(self, costs: CostModel, axis: int, axes: Axes) -> None:
        self._costs, self._axis, self._axes = costs, axis, axes
        self._problem, self._use_def = costs.problem, costs.problem.use_def
        self._choices = self._problem.choices(self._seeds(), axis, axes)
        self._kept = self._kept_for_backward()
        self._class = classes_of(self._use_def, self._look)
        is_tensor_axis = axis in self._problem.tensor_axes
        self._immovable = weights_in(self._use_def.program) if is_tensor_axis else set()

    def solve(self, price: float, deadline: float) -> dict[str, OperatorStrategy] | None:
        """The options that minimise seconds plus `price` for each byte; None if time runs out."""
        model, members = LinearProgram(), defaultdict(list)
        for node, number in self._class.items():
            members[number].append(node)
        binaries = {}
        for number, nodes in members.items():
            strategies, times = self._choices[nodes[0]], sum(map(self._times, nodes))
            binaries[number] = [
                model.variable(times * self._cost(nodes[0], x, price)) for x in strategies
            ]
            model.require(binaries[number], (), 1, 1)
        count = len(model.costs)
        self._add_edges(model, binaries, price)
        if (solution := model.solve(count, deadline)) is None:
            return None
        best = {number: int(solution[each].argmax()) for number, each in binaries.items()}
        return {node.name: self._choices[node][best[n]] for node, n in self._class.items()}

    def _seeds(self) -> list[tuple[Value, GroupedShard]]:
        """Every useful cut starts at the batch, at a weight, or at an annotation."""
        seeds, batch = [], {node for node, *_ in self._problem.batch()}
        for node in self._use_def.nodes:
            shards = [
                x for x in self._axes[self._axis][node.name].slots if isinstance(x, GroupedShard)
            ]
            if node.op != "placeholder" and node not in batch:
                seeds += [((node, 0), each) for each in shards if node.name in self._problem.pins]
                continue
            if node in batch or meta_of(node).role in (InputRole.PARAMETER, InputRole.BATCH):
                shards += self._problem.shards(
                    node, range(len(type_of(node).shape)), self._axis, self._axes
                )
            gradient = self._use_def.reads[node][0] if node.op == "placeholder" else None
            seeds += [(x, shard) for x in ((node, 0), gradient) if x for shard in shards]
        return seeds

    def _times(self, node: fx.Node) -> float:
        return self._problem.times.get(node.name, 1)

    def _kept_for_backward(self) -> dict[Value, float]:
        owner = memory.owners(self._use_def.program)
        weights = {}
        for value, reader in memory.last_readers(self._use_def.program, owner).items():
            if value.op == "call_function" and (
                is_item(value) or not isinstance(meta_of(value).type, list)
            ):
                is_kept = meta_of(reader).backward and not meta_of(value).backward
                weights[origin_of(value)] = 1.0 if is_kept else _TRANSIENT
        return weights

    def _look(self, node: fx.Node) -> Hashable:
        """All that its costs and its options depend on."""
        if op := self._use_def.ops.get(node):
            kind: Hashable = op.target, tuple(op.types), meta_of(node).backward
        else:
            kind = type_of(node), self._problem.optimizer.state.get(meta_of(node).key)
        others = (each[node.name] for axis, each in enumerate(self._axes) if axis != self._axis)
        return kind, tuple(self._choices[node]), *others, self._kept.get((node, 0))

    def _with(self, node: fx.Node, strategy: OperatorStrategy) -> list[Placements]:
        strategies = [
            strategy if i == self._axis else x[node.name] for i, x in enumerate(self._axes)
        ]
        return list(zip(*(each.slots for each in strategies), strict=True))

    def _cost(self, node: fx.Node, strategy: OperatorStrategy, price: float) -> float:
        costs, slots = self._costs, self._with(node, strategy)
        # Among equals, the plainest.
        seconds = 1e-8 * sum(
            1 + (x.groups > 1) for x in strategy.slots if isinstance(x, GroupedShard)
        )
        if node in self._use_def.ops:
            results = ((node, index) for index in range(len(strategy.outputs)))
            held = zip(results, slots[len(strategy.inputs) :], strict=True)
            nbytes = sum(
                self._kept[v] * type_of_value(v).nbytes * costs.share(x)
                for v, x in held
                if v in self._kept
            )
            return seconds + costs.operator(node, slots) + price * nbytes
        (updated, stored, _), key, size = slots, meta_of(node).key, type_of(node).nbytes
        nbytes = size * costs.share(stored)
        if key in self._use_def.program.outputs.gradients:
            nbytes += size * costs.share(updated) * (1 + self._problem.optimizer.state[key])
            seconds += costs.update(key, size, stored, updated)
        return seconds + price * nbytes

    def _add_edges(
        self, model: LinearProgram, binaries: Mapping[int, Sequence[int]], price: float
    ) -> None:
        use_def, classes = self._use_def, self._class
        edges: dict[Hashable, dict[tuple[Placement, Placement], int]] = {}

        def by_placement(node: fx.Node, slot: int) -> dict[Placement, list[int]]:
            found = defaultdict(list)
            for strategy, variable in zip(
                self._choices[node], binaries[classes[node]], strict=True
            ):
                found[strategy.slots[slot]].append(variable)
            return found

        def edge(value: Value, use: ValueUse) -> dict[tuple[Placement, Placement], int]:
            if (key := (classes[value[0]], value[1], classes[use.node], use.slot)) not in edges:
                given = by_placement(value[0], len(use_def.reads[value[0]]) + value[1])
                wanted = by_placement(*use)
                edges[key] = {(x, y): model.variable() for x in given for y in wanted}
                for side, marginals in enumerate((given, wanted)):
                    for placement, variables in marginals.items():
                        flows = [x for pair, x in edges[key].items() if pair[side] == placement]
                        model.require(flows, variables, 0, 0)
            return edges[key]

        for value, uses, times in self._distinct_fan_outs(regather=price > 0):
            flows = [edge(value, use) for use in uses]
            changes = (pair for each in flows for pair in each if pair[0] != pair[1])
            for pair in dict.fromkeys(changes):
                cost = times * self._conversion(value, uses[0].node, *pair, price)
                users = [each[pair] for each in flows if pair in each]
                if len(users) == 1:
                    model.costs[users[0]] += cost
                    continue
                shared = model.variable(cost)
                for user in users:
                    model.require([shared], [user], 0, np.inf)
        for value in use_def.results:
            given = by_placement(value[0], len(use_def.reads[value[0]]) + value[1])
            for placement, variables in given.items():
                cost = self._conversion(value, value[0], placement, REPLICATED, price)
                for variable in variables:
                    model.costs[variable] += cost
        for twins in (*self._problem.twins, *self._repeated_draws()):
            if len({(classes[node], index) for node, index in twins}) > 1:
                ours, theirs = (
                    by_placement(x, len(use_def.reads[x]) + index) for x, index in twins
                )
                for placement in ours.keys() | theirs.keys():
                    model.require(ours[placement], theirs[placement], 0, 0)

    def _repeated_draws(self) -> Iterator[tuple[Value, Value]]:
        """A draw that is repeated gives the same values only if it is cut alike."""
        draws: dict[int, fx.Node] = {}
        for node in self._use_def.ops:
            if (draw := meta_of(node).draw) is not None:
                yield (draws.setdefault(draw, node), 0), (node, 0)

    def _distinct_fan_outs(self, regather: bool) -> list[tuple[Value, list[ValueUse], float]]:
        """Each value with the uses that would share its conversions, and how many are like it."""
        examples: dict[Hashable, tuple[Value, list[ValueUse]]] = {}
        counts: dict[Hashable, float] = defaultdict(float)
        most_times = max(self._problem.times.values(), default=1)
        for value, uses in self._use_def.uses.items():
            is_released = regather or value[0].op == "placeholder"
            phases: dict[object, dict[Hashable, ValueUse]] = defaultdict(dict)
            for use in uses:
                phase = is_released and (use.node.op == "placeholder" or meta_of(use.node).backward)
                phases[phase][self._class[use.node], use.slot] = use
            for sharing in phases.values():
                key = self._class[value[0]], value[1], frozenset(sharing)
                examples[key] = value, [*sharing.values()]
                # A layer that stands for many takes in what one like it gives, as often as it runs.
                ends = (value[0], *(use.node for use in sharing.values()))
                times = max(map(self._times, ends))
                counts[key] += most_times if value[0] in self._immovable else times
        return [(*examples[key], count) for key, count in counts.items()]

    def _conversion(
        self, value: Value, user: fx.Node, source: Placement, target: Placement, price: float
    ) -> float:
        costs, axis, (shape, _) = self._costs, self._axis, type_of_value(value)
        held = tuple(each[value[0].name].outputs[value[1]] for each in self._axes)
        whole = type_of_value(value).nbytes * costs.share(replaced(held, axis, REPLICATED))
        is_bucketed = "placeholder" in (value[0].op, user.op)
        starts = min(whole / costs.bucket_bytes, 1) if is_bucketed else 1
        seconds = 0.0
        for move in moves_between((source,), (target,)):
            nbytes = (
                whole / self._problem.mesh[axis]
                if move.collective in (None, "all_to_all")
                else whole
            )
            shards = [x for x in move[1:] if isinstance(x, GroupedShard)]
            copies = sum(
                starts < UNBUCKETED_FRACTION or x.groups * np.prod(shape[: x.dim]) > 1
                for x in shards
            )
            if move.collective:
                travelling = costs.collective(move.collective, axis, nbytes, starts)
                seconds += travelling + copies * costs.copy(nbytes)
            else:
                seconds += 3 * costs.kernels.overhead + costs.copy(nbytes) * bool(shards)
            seconds += price * _TRANSIENT * nbytes
        is_barred = value[0] in self._immovable and source is not REPLICATED
        return float(seconds) * (_BARRED if is_barred else 1)
