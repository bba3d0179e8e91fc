"""Once the operators between matmuls are compiled together, some values never reach memory."""

from collections import Counter
from collections.abc import Callable

from torch import fx

from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import Value, meta_of
from oarlock.spmd.rules.rule import Op
from oarlock.spmd.use_def import UseDefGraph


def fractions_in_memory(
    use_def: UseDefGraph, flops: Callable[[Op], float]
) -> dict[fx.Node, list[float]]:
    """For each fused operator, return the fraction of each slot's bytes that it is charged for.

    A value is written if anything outside its kernel reads it, and a kernel reads it only once.
    """
    views = {node for node, op in use_def.ops.items() if getattr(op.target, "is_view", False)}
    #: For each fused operator, this says whether its kernel belongs to the backward pass.
    kernel = {
        node: meta_of(node).backward
        for node, op in use_def.ops.items()
        if not (node in views or flops(op) or op.target in pipeline_ops.STATEFUL)
        if not meta_of(node).is_working_copy
    }

    def under_views(value: Value | None) -> Value | None:
        while value and value[0] in views:
            value = use_def.reads[value[0]][0]
        return value

    def is_inside(value: Value, user: fx.Node) -> bool:
        return user in kernel and kernel.get(value[0]) == kernel[user]

    reads = {x: [*map(under_views, use_def.reads[x])] for x in use_def.nodes if x not in views}
    outside = [(v, x) for x, values in reads.items() for v in values if v and not is_inside(v, x)]
    written = {value for value, _ in outside} | set(map(under_views, use_def.results))
    readers = Counter((value, kernel[node]) for value, node in outside if node in kernel)
    fractions = {}
    for node, which in kernel.items():
        results = range(len(use_def.ops[node].types) - len(reads[node]))
        fractions[node] = [
            *(1 / readers[v, which] if v and not is_inside(v, node) else 0 for v in reads[node]),
            *((node, index) in written for index in results),
        ]
    return fractions
