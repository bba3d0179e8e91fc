"""Every plan follows one precision policy, so that the planner's choice cannot change a sum.

Under autocast, a weight is cast where it is stored, so only its 16-bit working copy travels. A
gradient is summed in the dtype of the program's output, both over ranks and over micro-batches.
"""

from collections.abc import Iterator

from torch import fx

from oarlock.graph.program import Value, meta_of
from oarlock.spmd.placement import PARTIAL
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.use_def import UseDefGraph, type_of_value


class GradientPaths:
    """A gradient's path holds the views, casts and sums between its terms and its parameter."""

    def __init__(self, use_def: UseDefGraph) -> None:
        self._use_def = use_def
        #: Each operator on a path has this strategy, which passes partial sums on unreduced.
        self.operators: dict[fx.Node, OperatorStrategy] = {}
        #: These values on the paths have fewer bits than the gradient, and must not be reduced.
        self.narrow: set[Value] = set()
        for node in use_def.inputs:
            if gradient := use_def.reads[node][0]:
                self._follow(gradient)

    def in_program_order(self) -> Iterator[tuple[fx.Node, OperatorStrategy]]:
        return ((x, self.operators[x]) for x in self._use_def.ops if x in self.operators)

    def _follow(self, gradient: Value) -> None:
        use_def, final, pending = self._use_def, type_of_value(gradient), [gradient]
        while pending:
            node, _ = value = pending.pop()
            if type_of_value(value).dtype.itemsize < final.dtype.itemsize:
                self.narrow.add(value)
            if node not in use_def.ops or node in self.operators:
                continue
            operands = [each for each in use_def.reads[node] if each]
            linear = (x for x in use_def.partials(node) if {*x.slots} == {PARTIAL})
            strategy = next(linear, None)
            if strategy and all(type_of_value(each).numel == final.numel for each in operands):
                self.operators[node] = strategy
                pending += operands


def apply_precision(
    use_def: UseDefGraph, paths: GradientPaths, axes: list[dict[str, OperatorStrategy]]
) -> None:
    """Overrule any strategy that would gather a weight before its cast, or reduce too early."""
    casts = [node for node in use_def.ops if meta_of(node).is_working_copy]
    for strategies in axes:
        for node in casts:
            stored = strategies[node.all_input_nodes[0].name].outputs
            strategies[node.name] = OperatorStrategy(stored, stored)
        for node, passes_partials in paths.in_program_order() if paths.narrow else ():
            narrow = (x for x in use_def.reads[node] if x and x in paths.narrow)
            if any(strategies[source.name].outputs[i] is PARTIAL for source, i in narrow):
                strategies[node.name] = passes_partials
