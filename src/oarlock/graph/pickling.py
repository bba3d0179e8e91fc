"""A graph is pickled as a flat list, since its nodes refer to each other too deeply for pickle."""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from oarlock.graph._torch import OpOverload


class _NodeName(str):
    """This string stands for the node of that name."""


class _FlatNode(NamedTuple):
    op: str
    target: Any
    arguments: Any
    name: str


def flattened(graph: fx.Graph) -> list[_FlatNode]:
    return [
        _FlatNode(
            node.op,
            str(node.target) if isinstance(node.target, OpOverload) else node.target,
            fx.map_arg((node.args, node.kwargs), lambda each: _NodeName(each.name)),
            node.name,
        )
        for node in graph.nodes
    ]


def rebuilt(nodes: list[_FlatNode]) -> fx.Graph:
    graph, made = fx.Graph(), dict[str, fx.Node]()
    for op, target, arguments, name in nodes:
        args, kwargs = map_aggregate(arguments, lambda x: made[x] if type(x) is _NodeName else x)
        if op == "call_function" and isinstance(target, str):
            target = functools.reduce(getattr, target.split("."), torch.ops)
        made[name] = graph.create_node(op, target, args, dict(kwargs), name)
    return graph
