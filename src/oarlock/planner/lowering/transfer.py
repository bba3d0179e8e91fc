"""Carries a sharding over to the same step at other sizes, so that a plan is solved only once.

Each operator keeps the dims that its counterpart had sharded. The rules work out the rest.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

from torch import fx

from oarlock.graph.program import InputRole, Value, meta_of, type_of
from oarlock.planner.lowering.problem import Axes, Problem
from oarlock.spmd.placement import REPLICATED, GroupedShard
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.use_def import UseDefGraph, type_of_value


def transferred(
    problem: Problem,
    source: UseDefGraph,
    solved: Axes,
    is_viable: Callable[[GroupedShard, int], bool],
) -> Axes:
    """`solved` is for `source`. `is_viable` says whether a shard leaves no rank empty."""
    use_def, axes = problem.use_def, problem.replicated()
    counterparts = dict(_counterparts(use_def, source))
    for axis, strategies in enumerate(solved):
        wishes = {node: strategies[other.name] for node, other in counterparts.items()}
        seeds = [
            *_of_same_size(use_def, source, counterparts, wishes),
            *_of_batch(problem, axis, axes),
        ]
        viable = (each for each in seeds if is_viable(each[1], problem.mesh[axis]))
        choices = problem.choices(viable, axis, axes)
        for (
            node,
            wish,
        ) in wishes.items():  # such as the sums over micro-batches, which no rule picks
            is_unsharded = not any(isinstance(each, GroupedShard) for each in wish.slots)
            if is_unsharded and node.name not in problem.pins and use_def.offers(node, wish):
                choices[node].append(wish)
        axes[axis] = _closest(use_def, choices, wishes)
    return axes


def _counterparts(use_def: UseDefGraph, source: UseDefGraph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Two captures may differ by a few views, so operators are counted within their layers."""
    ours, theirs = _by_kind(use_def), _by_kind(source)
    for kind, nodes in ours.items():
        if len(nodes) == len(theirs[kind]):
            yield from zip(nodes, theirs[kind], strict=True)


def _by_kind(use_def: UseDefGraph) -> dict[Hashable, list[fx.Node]]:
    kinds = defaultdict[Hashable, list[fx.Node]](list)
    for node, op in use_def.ops.items():
        where = meta_of(node).layer, meta_of(node).backward
        kinds[where, op.target, *map(len, op.shapes)].append(node)
    return kinds


def _of_same_size(
    use_def: UseDefGraph,
    source: UseDefGraph,
    counterparts: Mapping[fx.Node, fx.Node],
    wishes: Mapping[fx.Node, OperatorStrategy],
) -> Iterator[tuple[Value, GroupedShard]]:
    """A dim that has kept its size, as those of weights do, can be sharded just as it was."""
    for node, wish in wishes.items():
        values = [*use_def.reads[node], *((node, index) for index in range(len(wish.outputs)))]
        shapes = use_def.ops[node].shapes, source.ops[counterparts[node]].shapes
        for value, shard, ours, theirs in zip(values, wish.slots, *shapes, strict=True):
            if value and isinstance(shard, GroupedShard) and ours[shard.dim] == theirs[shard.dim]:
                yield value, shard


def _of_batch(problem: Problem, axis: int, axes: Axes) -> Iterator[tuple[Value, GroupedShard]]:
    inputs = (each for each in problem.use_def.inputs if meta_of(each).role is InputRole.BATCH)
    for node in dict.fromkeys([*inputs, *(node for node, *_ in problem.batch())]):
        shards = problem.shards(node, range(len(type_of(node).shape)), axis, axes)
        yield from (((node, 0), each) for each in shards)
    for node in problem.use_def.nodes:
        if (pin := problem.pins.get(node.name)) and isinstance(shard := pin[axis], GroupedShard):
            yield (node, 0), shard


def _closest(
    use_def: UseDefGraph,
    choices: Mapping[fx.Node, list[OperatorStrategy]],
    wishes: Mapping[fx.Node, OperatorStrategy],
) -> dict[str, OperatorStrategy]:
    """Among the options that are like the wish, or if none is, the one that sends the least."""
    chosen = {node: choices[node][0] for node in use_def.inputs}
    draws: dict[int, OperatorStrategy] = {}

    def distance(node: fx.Node, strategy: OperatorStrategy) -> tuple[bool, int]:
        pairs = (
            (x, wanted) for x, wanted in zip(use_def.reads[node], strategy.inputs, strict=True) if x
        )
        sent = (x for x, wanted in pairs if chosen[x[0]].outputs[x[1]] not in (REPLICATED, wanted))
        is_like = node in wishes and _outline(strategy) == _outline(wishes[node])
        return not is_like, sum(int(type_of_value(each).nbytes) for each in sent)

    for node in use_def.ops:
        chosen[node] = min(choices[node], key=functools.partial(distance, node))
        if (draw := meta_of(node).draw) is not None:
            chosen[node] = draws.setdefault(draw, chosen[node])
    return {node.name: strategy for node, strategy in chosen.items()}


def _outline(strategy: OperatorStrategy) -> list[object]:
    """What stays the same at any size. Samples and heads share a dim, but heads are in groups."""
    return [(x.dim, x.groups != 1) if isinstance(x, GroupedShard) else x for x in strategy.slots]
