"""Passes that have the backward pass compute a value again, so that it need not be kept."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from oarlock.program.program import Program, Role, is_item

aten = torch.ops.aten

_CHEAP = (aten.reshape.default, aten.permute.default, aten.expand.default, aten._to_copy.default)


def rederive_weights(program: Program) -> None:
    """A view or a cast of a gathered weight would keep it whole until backward."""
    derived: set[fx.Node] = set()
    for node in program.calls():
        source: Any = node.kwargs.get("self")
        if node.target in _CHEAP and (
            source in derived or source.meta.get("role") is Role.PARAMETER
        ):
            derived.add(node)
    _repeat(program, lambda node: node in derived)


def recompute(program: Program, layers: Collection[str]) -> None:
    """Of what these layers compute, only what leaves them is kept."""

    def block_of(node: fx.Node) -> str | None:
        layer = (node.args[0] if is_item(node) else node).meta.get("layer") or ""  # type: ignore[union-attr]
        while layer and layer not in layers:
            layer = layer.rpartition(".")[0]
        return layer or None

    blocks = {node: block_of(node) for node in program.graph.nodes if _is_forward(node)}
    kept = {
        source
        for node, block in blocks.items()
        for source in node.all_input_nodes
        if blocks.get(source) != block
    }
    _repeat(program, lambda node: blocks[node] is not None and node not in kept)


def _is_forward(node: fx.Node) -> bool:
    return node.op == "call_function" and not node.meta.get("backward")


def _repeat(program: Program, should: Callable[[fx.Node], bool]) -> None:
    copies: dict[fx.Node, fx.Node] = {}
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    for user in [node for node in program.calls() if node.meta.get("backward")]:
        needed, frontier = set(), [user]
        while frontier:
            for source in frontier.pop().all_input_nodes:
                is_new = source not in needed and source not in copies
                if is_new and _is_forward(source) and should(source):
                    needed.add(source)
                    frontier.append(source)
        with program.graph.inserting_before(user):
            for node in sorted(needed, key=order.__getitem__):
                copies[node] = program.graph.node_copy(node, lambda each: copies.get(each, each))
                copies[node].meta["backward"] = True
        for source in user.all_input_nodes:
            user.replace_input_with(source, copies.get(source, source))
    program.remove_unused()
