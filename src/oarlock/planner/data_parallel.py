"""Data parallelism and ZeRO, found without the solver: cut the batch, and follow it."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import fx

from oarlock.graph.program import Role, type_of
from oarlock.planner.problem import Axes, Problem
from oarlock.spmd.flow import Flow, Value, type_of_value
from oarlock.spmd.placement import PARTIAL, REPLICATED, Cut, Placement, cut_of
from oarlock.spmd.rules.rule import Option


def data_parallel(problem: Problem, stage: int = 0) -> list[dict[str, Option]]:
    """On every axis. `stage` applies on the last, unless the user has asked for another."""
    if stage and not problem.stage:
        problem = replace(problem, stage=stage, zero_axes=(len(problem.mesh) - 1,))
    axes = problem.replicated()
    for axis in range(len(problem.mesh)):
        axes[axis] = batch_cut(problem, axis, axes)
    return axes


def batch_cut(problem: Problem, axis: int, axes: Axes) -> dict[str, Option]:
    seeds = []
    for node, dim, groups in problem.batch():
        arrival = axes[axis][node.name].outputs[0]
        cuts = [arrival] if isinstance(arrival, Cut) else [*problem.cuts(node, [dim], axis, axes)]
        if groups > 1:
            cuts = [
                *filter(None, [cut_of(dim, type_of(node).shape[dim], problem.mesh[axis], groups)])
            ]
        seeds += [((node, 0), cut) for cut in cuts]
    return _follow(problem.flow, problem.choices(seeds, axis, axes))


def _follow(flow: Flow, choices: Mapping[fx.Node, list[Option]]) -> dict[str, Option]:
    """Each operator cuts the batch if it can, and otherwise puts off summing what is partial."""
    chosen = {node: choices[node][0] for node in flow.inputs}
    draws: dict[int, Option] = {}

    def moves(node: fx.Node, option: Option) -> Iterator[tuple[Value, Placement, Placement]]:
        for value, wanted in zip(flow.reads[node], option.inputs, strict=True):
            if value and (held := chosen[value[0]].outputs[value[1]]) != wanted:
                yield value, held, wanted

    def preference(node: fx.Node, option: Option) -> tuple[bool, bool, int]:
        cuts = any(isinstance(each, Cut) for each in option.slots)
        changes = list(moves(node, option))
        invents_terms = not cuts and any(wanted is PARTIAL for _, _, wanted in changes)
        sent = sum(type_of_value(x).nbytes for x, held, _ in changes if held is not REPLICATED)
        return not cuts, invents_terms, sent

    for node in flow.ops:
        chosen[node] = min(choices[node], key=functools.partial(preference, node))
        if "draw" in node.meta:
            chosen[node] = draws.setdefault(node.meta["draw"], chosen[node])
    # What follows from the batch alone, such as a mask, is cheaper to compute whole than to gather.
    for node in reversed(_from_whole_data(flow, chosen)):
        values = ((node, index) for index in range(len(chosen[node].outputs)))
        uses = (use for value in values for use in flow.uses.get(value, ()))
        if any(chosen[user].inputs[slot] is REPLICATED for user, slot in uses):
            chosen[node] = choices[node][0]
    return {node.name: option for node, option in chosen.items()}


def _from_whole_data(flow: Flow, chosen: Mapping[fx.Node, Option]) -> list[fx.Node]:
    """The operators that depend on no weight, no draw, and no input that arrives cut."""
    data = (node for node in flow.inputs if node.meta["role"] is not Role.PARAMETER)
    found = {node for node in data if chosen[node].outputs[0] is REPLICATED}
    for node in flow.ops:
        if "draw" not in node.meta and all(x and x[0] in found for x in flow.reads[node]):
            found.add(node)
    return [node for node in flow.ops if node in found]
