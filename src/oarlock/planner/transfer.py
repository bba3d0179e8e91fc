"""Carries a sharding over to the same step at other sizes, so that a plan is solved only once.

Each operator keeps the dims that its counterpart had sharded. The rules work out the rest.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

from torch import fx

from oarlock.graph.program import Role, type_of
from oarlock.planner.problem import Axes, Problem
from oarlock.spmd.flow import Flow, Value, type_of_value
from oarlock.spmd.placement import REPLICATED, Cut
from oarlock.spmd.rules.rule import Option


def transferred(
    problem: Problem, source: Flow, solved: Axes, is_viable: Callable[[Cut, int], bool]
) -> Axes:
    """`solved` is for `source`. `is_viable` says whether a shard leaves no rank empty."""
    flow, axes = problem.flow, problem.replicated()
    counterparts = dict(_counterparts(flow, source))
    for axis, options in enumerate(solved):
        wishes = {node: options[other.name] for node, other in counterparts.items()}
        seeds = [
            *_of_same_size(flow, source, counterparts, wishes),
            *_of_batch(problem, axis, axes),
        ]
        viable = (each for each in seeds if is_viable(each[1], problem.mesh[axis]))
        choices = problem.choices(viable, axis, axes)
        for (
            node,
            wish,
        ) in wishes.items():  # such as the sums over micro-batches, which no rule picks
            is_unsharded = not any(isinstance(each, Cut) for each in wish.slots)
            if is_unsharded and node.name not in problem.pins and flow.offers(node, wish):
                choices[node].append(wish)
        axes[axis] = _closest(flow, choices, wishes)
    return axes


def _counterparts(flow: Flow, source: Flow) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Two captures may differ by a few views, so operators are counted within their layers."""
    ours, theirs = _by_kind(flow), _by_kind(source)
    for kind, nodes in ours.items():
        if len(nodes) == len(theirs[kind]):
            yield from zip(nodes, theirs[kind], strict=True)


def _by_kind(flow: Flow) -> dict[Hashable, list[fx.Node]]:
    kinds = defaultdict[Hashable, list[fx.Node]](list)
    for node, op in flow.ops.items():
        where = node.meta.get("layer"), node.meta["backward"]
        kinds[where, op.target, *map(len, op.shapes)].append(node)
    return kinds


def _of_same_size(
    flow: Flow,
    source: Flow,
    counterparts: Mapping[fx.Node, fx.Node],
    wishes: Mapping[fx.Node, Option],
) -> Iterator[tuple[Value, Cut]]:
    """A dim that has kept its size, as those of weights do, can be sharded just as it was."""
    for node, wish in wishes.items():
        values = [*flow.reads[node], *((node, index) for index in range(len(wish.outputs)))]
        shapes = flow.ops[node].shapes, source.ops[counterparts[node]].shapes
        for value, cut, ours, theirs in zip(values, wish.slots, *shapes, strict=True):
            if value and isinstance(cut, Cut) and ours[cut.dim] == theirs[cut.dim]:
                yield value, cut


def _of_batch(problem: Problem, axis: int, axes: Axes) -> Iterator[tuple[Value, Cut]]:
    inputs = (each for each in problem.flow.inputs if each.meta["role"] is Role.BATCH)
    for node in dict.fromkeys([*inputs, *(node for node, *_ in problem.batch())]):
        cuts = problem.cuts(node, range(len(type_of(node).shape)), axis, axes)
        yield from (((node, 0), each) for each in cuts)
    for node in problem.flow.nodes:
        if (pin := problem.pins.get(node.name)) and isinstance(cut := pin[axis], Cut):
            yield (node, 0), cut


def _closest(
    flow: Flow, choices: Mapping[fx.Node, list[Option]], wishes: Mapping[fx.Node, Option]
) -> dict[str, Option]:
    """Among the options that are like the wish, or if none is, the one that sends the least."""
    chosen = {node: choices[node][0] for node in flow.inputs}
    draws: dict[int, Option] = {}

    def distance(node: fx.Node, option: Option) -> tuple[bool, int]:
        pairs = (
            (x, wanted) for x, wanted in zip(flow.reads[node], option.inputs, strict=True) if x
        )
        sent = (x for x, wanted in pairs if chosen[x[0]].outputs[x[1]] not in (REPLICATED, wanted))
        is_like = node in wishes and _outline(option) == _outline(wishes[node])
        return not is_like, sum(int(type_of_value(each).nbytes) for each in sent)

    for node in flow.ops:
        chosen[node] = min(choices[node], key=functools.partial(distance, node))
        if "draw" in node.meta:
            chosen[node] = draws.setdefault(node.meta["draw"], chosen[node])
    return {node.name: option for node, option in chosen.items()}


def _outline(option: Option) -> list[object]:
    """What stays the same at any size. Samples and heads share a dim, but heads are in groups."""
    return [(x.dim, x.groups != 1) if isinstance(x, Cut) else x for x in option.slots]
