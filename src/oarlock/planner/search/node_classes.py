"""Nodes with similar neighbourhoods form a class, so repeated layers share one choice."""

from collections.abc import Callable, Hashable

from torch import fx

from oarlock.spmd.use_def import UseDefGraph

#: With fewer rounds, nodes that play different parts share a class, and plans get worse.
_ROUNDS = 3


def classes_of(
    use_def: UseDefGraph, signature: Callable[[fx.Node], Hashable]
) -> dict[fx.Node, int]:
    """Number the nodes by their own signatures and by those of their neighbours."""

    def numbered(key: Callable[[fx.Node], Hashable]) -> dict[fx.Node, int]:
        numbers: dict[Hashable, int] = {}
        return {node: numbers.setdefault(key(node), len(numbers)) for node in use_def.nodes}

    def with_neighbours(node: fx.Node) -> Hashable:
        sources = tuple(value and (classes[value[0]], value[1]) for value in use_def.reads[node])
        users = frozenset((classes[x.node], x.slot) for x in use_def.uses.get((node, 0), ()))
        return classes[node], sources, users

    classes = numbered(signature)
    for _ in range(_ROUNDS):
        classes = numbered(with_neighbours)
    return classes
