"""Data parallelism and ZeRO, found without the solver: cut the batch, and follow it."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import fx

from oarlock.graph.program import InputRole, Value, is_random, meta_of, type_of
from oarlock.planner.lowering.problem import Axes, Problem
from oarlock.spmd.placement import PARTIAL, REPLICATED, GroupedShard, Placement, finest_shard
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.use_def import UseDefGraph, type_of_value


def data_parallel(problem: Problem, stage: int = 0) -> list[dict[str, OperatorStrategy]]:
    """On every axis. `stage` applies on the last, unless the user has asked for another."""
    if stage and not problem.stage:
        problem = replace(problem, stage=stage, zero_axes=(len(problem.mesh) - 1,))
    axes = problem.replicated()
    for axis in range(len(problem.mesh)):
        axes[axis] = batch_cut(problem, axis, axes)
    return axes


def batch_cut(problem: Problem, axis: int, axes: Axes) -> dict[str, OperatorStrategy]:
    seeds = []
    for node, dim, groups in problem.batch():
        arrival = axes[axis][node.name].outputs[0]
        shards = (
            [arrival]
            if isinstance(arrival, GroupedShard)
            else [*problem.shards(node, [dim], axis, axes)]
        )
        if groups > 1:
            shards = [
                *filter(
                    None, [finest_shard(dim, type_of(node).shape[dim], problem.mesh[axis], groups)]
                )
            ]
        seeds += [((node, 0), shard) for shard in shards]
    return _follow(problem.use_def, problem.choices(seeds, axis, axes))


def _follow(
    use_def: UseDefGraph, choices: Mapping[fx.Node, list[OperatorStrategy]]
) -> dict[str, OperatorStrategy]:
    """Each operator cuts the batch if it can, and otherwise puts off summing what is partial."""
    chosen = {node: choices[node][0] for node in use_def.inputs}
    draws: dict[int, OperatorStrategy] = {}

    def moves(
        node: fx.Node, strategy: OperatorStrategy
    ) -> Iterator[tuple[Value, Placement, Placement]]:
        for value, wanted in zip(use_def.reads[node], strategy.inputs, strict=True):
            if value and (held := chosen[value[0]].outputs[value[1]]) != wanted:
                yield value, held, wanted

    def preference(node: fx.Node, strategy: OperatorStrategy) -> tuple[bool, bool, int]:
        shards = any(isinstance(each, GroupedShard) for each in strategy.slots)
        changes = list(moves(node, strategy))
        invents_terms = not shards and any(wanted is PARTIAL for _, _, wanted in changes)
        sent = sum(type_of_value(x).nbytes for x, held, _ in changes if held is not REPLICATED)
        return not shards, invents_terms, sent

    for node in use_def.ops:
        chosen[node] = min(choices[node], key=functools.partial(preference, node))
        if (draw := meta_of(node).draw) is not None:
            chosen[node] = draws.setdefault(draw, chosen[node])
    # What follows from the batch alone, such as a mask, is cheaper to compute whole than to gather.
    for node in reversed(_from_whole_data(use_def, chosen)):
        values = ((node, index) for index in range(len(chosen[node].outputs)))
        uses = (use for value in values for use in use_def.uses.get(value, ()))
        if any(chosen[user].inputs[slot] is REPLICATED for user, slot in uses):
            chosen[node] = choices[node][0]
    return {node.name: strategy for node, strategy in chosen.items()}


def _from_whole_data(
    use_def: UseDefGraph, chosen: Mapping[fx.Node, OperatorStrategy]
) -> list[fx.Node]:
    """The operators that depend on no weight, no draw, and no input that arrives cut."""
    data = (node for node in use_def.inputs if meta_of(node).role is not InputRole.PARAMETER)
    found = {node for node in data if chosen[node].outputs[0] is REPLICATED}
    for node in use_def.ops:
        if not is_random(node) and all(x and x[0] in found for x in use_def.reads[node]):
            found.add(node)
    return [node for node in use_def.ops if node in found]
