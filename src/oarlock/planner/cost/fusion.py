"""Which values never reach memory, once the operators between products are compiled together."""

from collections import Counter
from collections.abc import Callable

from torch import fx

from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import Value, meta_of
from oarlock.spmd.rules.rule import Op
from oarlock.spmd.use_def import UseDefGraph


def shares_in_memory(
    use_def: UseDefGraph, is_product: Callable[[Op], bool]
) -> dict[fx.Node, list[float]]:
    """For each operator that is fused, the share of each slot's bytes that it is charged for.

    A value is written if anything outside its kernel reads it, and a kernel reads it once.
    """
    views = {node for node, op in use_def.ops.items() if getattr(op.target, "is_view", False)}
    fused = {
        node
        for node, op in use_def.ops.items()
        if not (
            node in views
            or is_product(op)
            or op.target in pipeline_ops.STATEFUL
            or meta_of(node).is_working_copy
        )
    }

    def under_views(value: Value | None) -> Value | None:
        while value and value[0] in views:
            value = use_def.reads[value[0]][0]
        return value

    def is_inside(value: Value, user: fx.Node) -> bool:
        return {value[0], user} <= fused and meta_of(value[0]).backward == meta_of(user).backward

    reads = {x: [*map(under_views, use_def.reads[x])] for x in use_def.nodes if x not in views}
    outside = [(v, x) for x, values in reads.items() for v in values if v and not is_inside(v, x)]
    written = {value for value, _ in outside} | set(map(under_views, use_def.results))
    readers = Counter((value, meta_of(node).backward) for value, node in outside if node in fused)
    return {
        node: [
            *(
                1 / readers[v, meta_of(node).backward] if v and not is_inside(v, node) else 0
                for v in reads[node]
            ),
            *(
                (node, index) in written
                for index in range(len(use_def.ops[node].types) - len(reads[node]))
            ),
        ]
        for node in fused
    }
