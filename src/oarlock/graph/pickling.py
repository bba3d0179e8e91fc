"""Pickles a program as a flat list: its nodes refer to each other too deeply for `pickle`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from oarlock.graph._torch import OpOverload
from oarlock.graph.program import Outputs, Program

#: These keys of `meta` hold nodes.
_LEFT_OUT = ("origin", "shares", "holds", "converts")


class _Name(str):
    """Stands for the node of this name."""


class _Node(NamedTuple):
    op: str
    target: Any
    arguments: Any
    name: str
    meta: dict[str, Any]


def flattened(program: Program) -> tuple[list[_Node], str, int]:
    nodes = [
        _Node(
            node.op,
            str(node.target) if isinstance(node.target, OpOverload) else node.target,
            fx.map_arg((node.args, node.kwargs), lambda each: _Name(each.name)),
            node.name,
            {key: value for key, value in node.meta.items() if key not in _LEFT_OUT},
        )
        for node in program.graph.nodes
    ]
    return nodes, program.device_type, program.peak_bytes


def rebuilt(flat: tuple[list[_Node], str, int]) -> Program:
    program, made = Program(), dict[str, fx.Node]()
    nodes, program.device_type, program.peak_bytes = flat
    for op, target, arguments, name, meta in nodes:
        args, kwargs = map_aggregate(arguments, lambda x: made[x] if isinstance(x, _Name) else x)
        if op == "output":
            program.finish(Outputs(*args[0]))
            continue
        if op == "call_function" and isinstance(target, str):
            target = functools.reduce(getattr, target.split("."), torch.ops)
        made[name] = node = program.graph.create_node(op, target, args, dict(kwargs), name)
        node.meta.update(meta)
        if op == "placeholder":
            program.inputs[meta["key"]] = node
    return program
