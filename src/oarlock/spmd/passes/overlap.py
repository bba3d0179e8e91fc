"""This pass overlaps communication with computation.

It splits each collective into a start and a `wait`. An all-gather of weights then starts one bucket
ahead, and every wait moves down to the first node that needs its result. At most two collectives
are in flight besides the one that has started ahead, which bounds the memory that they hold.
"""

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


def overlap_collectives(program: Program) -> None:
    previous_gather = None
    for node in list(program.calls()):
        if node.target is pipeline_ops.pause:
            previous_gather = None
        if not (meta := meta_of(node)).resharding:
            continue
        tensors = [each for name, each in operands(node) if name == "tensors"]
        start = node
        if node.target is collectives.all_gather and all(map(is_input_or_working_copy, tensors)):
            if previous_gather and meta_of(previous_gather).backward == meta.backward:
                start = previous_gather
            previous_gather = node
        with program.graph.inserting_before(start):
            _split(program, node, tensors)
    _wait_late(program.graph)


def _split(program: Program, node: fx.Node, tensors: list[fx.Node]) -> None:
    """Add the start of a collective, and turn its own node into the wait."""
    meta = meta_of(node)
    results = 0 if meta.overwrites else sum(each.nbytes for each in result_types(node) if each)
    # The start's type makes the memory analysis count what the collective holds meanwhile.
    held = TensorType((results + meta.workspace,), torch.uint8)
    start_meta = meta.timing()._replace(resharding=meta.resharding)
    start = program.add(node.target, {**node.kwargs, "sync": False}, held, start_meta)
    node.target, node.kwargs = collectives.wait, {"started": start}
    update_meta(node, resharding=None, workspace=0, keeps_alive=tensors)


def _wait_late(graph: fx.Graph) -> None:
    # Each chain is a postponed wait, followed by the nodes that only pass its results on.
    chains: list[list[fx.Node]] = []
    for node in list(graph.nodes):
        needed = [chain for chain in chains if any(x in chain for x in node.all_input_nodes)]
        if node.target is collectives.wait:
            chains.append([node])
        elif needed and (is_item(node) or node.target is pipeline_ops.accumulate):
            needed[0].append(node)
        else:
            overdue = chains[:-1] if meta_of(node).resharding else []
            overdue = chains if node.target is pipeline_ops.pause else overdue
            for chain in [each for each in chains if each in needed or each in overdue]:
                chains.remove(chain)
                for each in chain:
                    node.prepend(each)
