"""This analysis finds which values share memory, and how much is in use at each point."""

from collections.abc import Collection, Iterator

import torch
from torch import fx

from oarlock.graph._torch import OpOverload, signature_of
from oarlock.graph.program import Program, is_item, meta_of, origin_of, result_types, type_of

aten = torch.ops.aten


def viewed(node: fx.Node) -> fx.Node | None:
    """Return the value in whose memory this one lies, or may lie: `reshape` copies when it must."""
    if is_item(node):
        whole, index = origin_of(node)
        overwritten = meta_of(whole).overwrites
        return overwritten[index] if overwritten else viewed(whole)
    if (meta := meta_of(node)).overwrites:
        return None if isinstance(meta.type, list) else meta.overwrites[0]
    if isinstance(node.target, OpOverload) and signature_of(node.target).is_view:
        return node.all_input_nodes[0]
    return None


def owners(program: Program) -> dict[fx.Node, fx.Node]:
    """Map each value to the one that allocated its memory."""
    owner: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        source = viewed(node)
        owner[node] = node if source is None else owner[source]
    return owner


def last_readers(program: Program, owner: dict[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
    """Map each owner to the last node that needs its memory."""
    return {
        owner[each]: node
        for node in program.graph.nodes
        for each in (node, *node.all_input_nodes, *meta_of(node).keeps_alive)
    }


def bytes_in_use(
    program: Program, besides: Collection[fx.Node] = ()
) -> Iterator[tuple[fx.Node, int]]:
    """Yield the bytes in use while each call runs, and at the end.

    The inputs are not counted, and neither is what the calls in `besides` make.
    """
    owner = owners(program)
    freed: dict[fx.Node, int] = {}
    for value, reader in last_readers(program, owner).items():
        is_counted = value.op == "call_function" and origin_of(value)[0] not in besides
        if is_counted and not isinstance(meta_of(value).type, list | None):
            freed[reader] = freed.get(reader, 0) + type_of(value).nbytes
    held = 0
    for node in program.graph.nodes:
        if node.op == "output":
            yield node, held
        elif node.op == "call_function" and not is_item(node) and node not in besides:
            values = list(node.users) if isinstance(meta_of(node).type, list) else [node]
            kept = sum(type_of(x).nbytes for x in values if owner[x] is x and meta_of(x).type)
            is_new = viewed(node) is None and not meta_of(node).overwrites
            made = sum(each.nbytes for each in result_types(node) if each) if is_new else kept
            yield node, held + made + meta_of(node).workspace
            held += kept
        held -= freed.get(node, 0)
