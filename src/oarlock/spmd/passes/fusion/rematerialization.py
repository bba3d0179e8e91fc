"""Backward computes a pointwise value again if that needs nothing but what forward keeps anyway.

Inside a kernel that costs little, and forward then neither stores the value nor keeps it.
"""

from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.fusion.formulas import Formula
from oarlock.graph.fusion.rows import rows_in
from oarlock.graph.fusion.selection import source_of_rows, under_views
from oarlock.graph.program import Program, meta_of, type_of
from oarlock.spmd.passes.recompute import repeat_in_backward

#: A value is worth so many calls, and reading so many tensors of its size.
_MOST_CALLS, _MOST_READS = 10, 2


def rematerialize(program: Program, formulas: Mapping[fx.Node, Formula]) -> None:
    #: These are the values that forward keeps, each with the calls of backward that read it.
    kept: dict[fx.Node, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)
    for node in program.calls():
        if meta_of(node).backward and memory.viewed(node) is None:
            for each in node.all_input_nodes:
                kept[under_views(each)].append((node, each))
    repeated: set[fx.Node] = set()
    for node in (x for x in formulas if x in kept and not meta_of(x).backward):
        rows = rows_in(formulas[node].frame)
        is_streamed = all(
            reader in formulas
            and rows_in(formulas[reader].frame) == rows
            and source_of_rows(view) is node
            for reader, view in kept[node]
        )
        if is_streamed and (calls := _derivation(node, formulas, kept)):
            repeated |= calls
            del kept[node]
    repeat_in_backward(program, lambda node: under_views(node) in repeated)
    for node in reversed(program.graph.nodes):
        if not node.users and under_views(node) in repeated:
            program.graph.erase_node(node)


def _derivation(
    value: fx.Node, formulas: Mapping[fx.Node, Formula], kept: Mapping[fx.Node, object]
) -> set[fx.Node] | None:
    """Return the calls that lead to a value from what is kept, if they are few and pointwise."""
    calls, reads, frontier = set[fx.Node](), set[fx.Node](), [value]
    shape = formulas[value].frame
    while frontier:
        formula = formulas.get(node := frontier.pop())
        if not (formula and formula.is_pointwise and formula.frame == shape):
            return None
        calls.add(node)
        for each in node.all_input_nodes:
            source = under_views(each)
            if source in kept or source.op == "placeholder":
                reads.update([source] * (type_of(each).shape == shape))
            elif each not in calls:
                frontier.append(each)
        if len(calls) > _MOST_CALLS or len(reads) > _MOST_READS:
            return None
    return calls
