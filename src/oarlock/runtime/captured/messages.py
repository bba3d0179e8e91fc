"""Notes on a rank's program what each of its operators sends, and to whom, for the mapper."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import cast

from oarlock.comm import world
from oarlock.graph import pipeline_ops
from oarlock.graph.program import Message, Program, When, name_of, type_of, when_of
from oarlock.planner.plans import Plan
from oarlock.spmd import collectives
from oarlock.spmd.flow import Flow
from oarlock.spmd.placement import Seat
from oarlock.spmd.sharding import Sharding, row_update


def address(
    local: Program,
    flow: Flow,
    sharding: Sharding,
    lines: Sequence[Sequence[int]],
    stages: Sequence[int],
    plan: Plan,
) -> None:
    """`lines` are this rank's groups along each axis, and `stages` its counterparts in each."""
    rank, local.peak_bytes = world.get_rank(), plan.peak_bytes
    for node in local.calls():
        times = plan.pipeline.micro_batches if plan.pipeline and when_of(node) is When.EVERY else 1
        if "axis" in node.meta:
            ranks, nbytes = tuple(lines[node.meta["axis"]]), node.meta["nbytes"]
        elif node.target is pipeline_ops.send:
            ranks = rank, stages[cast(int, node.kwargs["stage"])]
            nbytes = type_of(node.all_input_nodes[0]).nbytes
        elif node.target is pipeline_ops.recv:
            ranks, nbytes = (stages[node.meta["arrival"].stage], rank), type_of(node).nbytes
        else:
            continue
        node.meta["message"] = Message(name_of(node.target), ranks, nbytes, times)
    with local.graph.inserting_before(local.graph.find_nodes(op="output")[0]):
        for axis, nbytes in _gathered_by_the_update(flow, sharding).items():
            message = Message("all_gather", tuple(lines[axis]), nbytes)
            local.add(collectives.gather_after_update, {}, None, backward=True, message=message)


def _gathered_by_the_update(flow: Flow, sharding: Sharding) -> Counter[int]:
    seat, by_axis = Seat.first(sharding.mesh), Counter[int]()
    for node in (flow.program.inputs[key] for key in flow.program.outputs.gradients):
        type, residence = type_of(node), sharding.residence(node)
        if rows := row_update(type, residence, seat):
            elements = math.prod(seat.shape(type.shape, residence.stored))
            by_axis[rows[0]] += elements * type.dtype.itemsize
    return by_axis
