"""This pass hands each run of consecutive ATen operators to Inductor, and calls what it compiles.

A collective, a random operator, a working copy or an operator with symbolic arguments ends a run.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from oarlock.graph._torch import OpOverload
from oarlock.graph.analysis import memory
from oarlock.graph.codegen import split_arguments
from oarlock.graph.program import (
    Program,
    RunsOn,
    is_item,
    is_random,
    meta_of,
    origin_of,
    runs_on,
    type_of,
)
from oarlock.graph.sizes import is_symbolic

aten = torch.ops.aten


def fuse_operators(program: Program) -> None:
    runs = [list(run) for kind, run in itertools.groupby(program.graph.nodes, _kind_of) if kind]
    for run in runs:
        if sum(memory.viewed(each) is None for each in run) > 1:
            _replace(program, run)
    program.reread_outputs()


def _kind_of(node: fx.Node) -> RunsOn | None:
    """Neighbours of the same kind are fused. A node that cannot be fused has none."""
    call = origin_of(node)[0]
    is_fusable = isinstance(call.target, OpOverload) and not (
        is_random(call) or meta_of(call).is_working_copy or is_symbolic([*call.kwargs.values()])
    )
    return runs_on(node) if is_fusable else None


def _replace(program: Program, run: Sequence[fx.Node]) -> None:
    inside = set(run)
    inputs = list(dict.fromkeys(x for node in run for x in node.all_input_nodes if x not in inside))
    outputs = [node for node in run if any(user not in inside for user in node.users)]
    compiled = _compiled(run, inputs, outputs)

    def fused(tensors: Sequence[torch.Tensor]) -> Any:
        return compiled(*tensors)

    with program.graph.inserting_before(run[0]):
        meta = meta_of(run[0]).timing()._replace(is_fused=True)
        call = program.add(fused, {"tensors": inputs}, [*map(type_of, outputs)], meta)
        for index, each in enumerate(outputs):
            each.replace_all_uses_with(program.item(call, index), lambda user: user not in inside)
    for node in reversed(run):
        program.graph.erase_node(node)


def _compiled(
    run: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> Callable[..., Any]:
    graph = fx.Graph()
    copies = {each: graph.placeholder(f"input_{index}") for index, each in enumerate(inputs)}
    for node in run:
        args, kwargs = (
            (node.args, {}) if is_item(node) else split_arguments(node.target, node.kwargs)
        )
        args, kwargs = fx.map_arg((tuple(args), kwargs), copies.__getitem__)
        copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    # A result that is a view is copied, since later passes take every result to own its memory.
    graph.output(
        [
            graph.call_function(aten.clone.default, (copies[x],)) if memory.viewed(x) else copies[x]
            for x in outputs
        ]
    )
    is_dynamic = is_symbolic([meta_of(each).type for each in inputs])
    return torch.compile(fx.GraphModule({}, graph), dynamic=is_dynamic)
