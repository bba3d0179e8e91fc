"""Data parallelism and ZeRO, found without the solver: cut the batch, and follow it."""

from collections.abc import Mapping
from dataclasses import replace

from torch import fx

from oarlock.planner.problem import Problem
from oarlock.program.program import Role, type_of
from oarlock.spmd.flow import Value, type_of_value
from oarlock.spmd.placement import PARTIAL, REPLICATED, Cut, Placement
from oarlock.spmd.rules.rule import Option


def data_parallel(problem: Problem, stage: int = 0) -> list[dict[str, Option]]:
    """On every axis. `stage` applies on the last, unless the user has asked for another."""
    if stage and not problem.stage:
        problem = replace(problem, stage=stage, zero_axes=(len(problem.mesh) - 1,))
    flow, axes = problem.flow, problem.replicated()
    batch = [x for x in flow.inputs if x.meta["role"] is Role.BATCH and type_of(x).shape]
    rows = max(batch, key=lambda x: type_of(x).numel).meta["type"].shape[0] if batch else 0
    for axis in range(len(problem.mesh)):
        seeds = []
        for node in (each for each in batch if type_of(each).shape[0] == rows):
            arrival = axes[axis][node.name].outputs[0]
            cuts = [arrival] if isinstance(arrival, Cut) else problem.cuts(node, [0], axis, axes)
            seeds += [((node, 0), cut) for cut in cuts]
        axes[axis] = _follow(problem, problem.choices(seeds, axis, axes))
    return axes


def _follow(problem: Problem, choices: Mapping[fx.Node, list[Option]]) -> dict[str, Option]:
    flow = problem.flow
    chosen = {node: choices[node][0] for node in flow.inputs}
    draws: dict[int, Option] = {}

    def held(value: Value | None) -> Placement:
        return chosen[value[0]].outputs[value[1]] if value else REPLICATED

    def sent(node: fx.Node, option: Option) -> int:
        moves = zip(flow.reads[node], option.inputs, strict=True)
        return sum(
            type_of_value(v).nbytes for v, x in moves if v and held(v) not in (x, REPLICATED)
        )

    # What follows from the batch alone, such as a mask, costs little to have whole.
    cheap = {
        x
        for x in flow.inputs
        if x.meta["role"] is not Role.PARAMETER and held((x, 0)) is REPLICATED
    }
    for node in flow.ops:
        cuts = [x for x in choices[node] if any(isinstance(each, Cut) for each in x.slots)]
        sums = [
            x
            for x in choices[node]
            if all(
                held(v) is PARTIAL or each is REPLICATED
                for v, each in zip(flow.reads[node], x.inputs, strict=True)
            )
        ]
        chosen[node] = min(cuts or sums or choices[node], key=lambda option: sent(node, option))
        if "draw" in node.meta:
            chosen[node] = draws.setdefault(node.meta["draw"], chosen[node])
        elif all(value and value[0] in cheap for value in flow.reads[node]):
            cheap.add(node)
    for node in reversed(flow.ops):
        uses = (
            use for i in range(len(chosen[node].outputs)) for use in flow.uses.get((node, i), ())
        )
        if node in cheap and any(chosen[user].inputs[slot] is REPLICATED for user, slot in uses):
            chosen[node] = choices[node][0]
    return {node.name: option for node, option in chosen.items()}
