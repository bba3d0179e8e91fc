"""This pass overlaps communication with computation.

It splits each collective into a start and a `wait`. An all-gather of weights then starts early, and
every wait moves down to the first node that needs its result. A budget of bytes bounds how far:
once for the weights that are gathered ahead, and once for the other collectives in flight.

All ranks must start their collectives in one order, so sizes here are those of whole tensors.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import fx

from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import (
    Program,
    TensorType,
    is_input_or_working_copy,
    is_item,
    meta_of,
    operands,
    result_types,
    update_meta,
)
from oarlock.spmd import collectives
from oarlock.spmd.use_def import type_of_value


class _Budget(NamedTuple):
    nbytes: int
    #: So many collectives may be in flight besides the newest, however large they are.
    least: int


def overlap_collectives(program: Program, is_tight: bool = False) -> None:
    """Where memory `is_tight`, the budget is one large collective, and any larger one blocks."""
    sizes = {
        node: sum(int(type_of_value(each).nbytes) for each in resharding.values)
        for node in program.calls()
        if (resharding := meta_of(node).resharding)
    }
    if not sizes:
        return
    # This leaves out the few that are far larger than any layer's, such as a vocabulary's.
    large = sorted(sizes.values())[len(sizes) * 9 // 10]
    budget = _Budget(large, 0) if is_tight else _Budget(2 * large, 1)
    split = {node: size for node, size in sizes.items() if size <= budget.nbytes or budget.least}
    _wait_late(program.graph, _start_early(program, split, budget), budget)


def _start_early(
    program: Program, sizes: dict[fx.Node, int], budget: _Budget
) -> dict[fx.Node, int]:
    """Split these collectives. Return the size of each start, but for gathers of weights."""
    #: A gather starts before the first of these waits. The others are those that are then ahead.
    window, others = deque[fx.Node](), {}
    for node in list(program.calls()):
        if node.target is pipeline_ops.pause:
            window.clear()
        if node not in sizes:
            continue
        tensors = [each for name, each in operands(node) if name == "tensors"]
        if node.target is not collectives.all_gather or not all(
            map(is_input_or_working_copy, tensors)
        ):
            others[_split(program, node, tensors, before=node)] = sizes[node]
            continue
        if window and meta_of(window[0]).backward != meta_of(node).backward:
            window.clear()
        window.append(node)
        while len(window) > 1 + budget.least and (
            sum(map(sizes.__getitem__, window)) - sizes[window[0]] > budget.nbytes
        ):
            window.popleft()
        _split(program, node, tensors, before=window[0])
    return others


def _split(program: Program, node: fx.Node, tensors: list[fx.Node], before: fx.Node) -> fx.Node:
    """Add and return the start of a collective, and turn its own node into the wait."""
    meta = meta_of(node)
    results = 0 if meta.overwrites else sum(each.nbytes for each in result_types(node) if each)
    # The start's type makes the memory analysis count what the collective holds meanwhile.
    held = TensorType((results + meta.workspace,), torch.uint8)
    start_meta = meta.timing()._replace(resharding=meta.resharding)
    with program.graph.inserting_before(before):
        start = program.add(node.target, {**node.kwargs, "sync": False}, held, start_meta)
    node.target, node.kwargs = collectives.wait, {"started": start}
    update_meta(node, resharding=None, workspace=0, keeps_alive=tensors)
    return start


def _wait_late(graph: fx.Graph, sizes: dict[fx.Node, int], budget: _Budget) -> None:
    # Each chain is a postponed wait, followed by the nodes that only pass its results on.
    chains: list[list[fx.Node]] = []
    for node in list(graph.nodes):
        needed = [chain for chain in chains if any(x in chain for x in node.all_input_nodes)]
        if node.target is collectives.wait:
            chains.append([node])
        elif needed and (is_item(node) or node.target is pipeline_ops.accumulate):
            needed[0].append(node)
        else:
            overdue = chains if node.target is pipeline_ops.pause else []
            if meta_of(node).resharding and (node in sizes or "sync" not in node.kwargs):
                overdue = _over_budget(chains, sizes.get(node, budget.nbytes), sizes, budget)
            for chain in [each for each in chains if each in needed or each in overdue]:
                chains.remove(chain)
                for each in chain:
                    node.prepend(each)


def _over_budget(
    chains: list[list[fx.Node]], held: int, sizes: dict[fx.Node, int], budget: _Budget
) -> list[list[fx.Node]]:
    """Return the oldest chains, which must end before a collective of `held` bytes starts."""
    for count, chain in enumerate(reversed(chains)):
        held += sizes.get(chain[0].all_input_nodes[0], 0)
        if held > budget.nbytes and count >= budget.least:
            return chains[: len(chains) - count]
    return []
