"""Calls that work on the same rows are grouped, and each group is given a place in the program.

A group is open until something outside it needs one of its results. Until then it moves down to
each call that joins it. Afterwards, a call can still move up to it if its operands are there.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.fusion.formulas import Formula
from oarlock.graph.fusion.rows import keeps_rows, rows_in
from oarlock.graph.fusion.selection import under_views
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import Program, meta_of, origin_of, type_of
from oarlock.spmd.graph_resharder import is_weight

#: A call that moves keeps tensors alive for longer, so it passes at most so many unfused ones.
_MOST_PASSED = 8
#: The C compiler's time grows faster than a loop's length.
_MOST_CALLS = 64


@dataclass(eq=False)
class CallGroup:
    calls: list[fx.Node]
    rows: int
    #: The group runs in the place of this call.
    anchor: fx.Node
    #: So many unfused calls come before its first one.
    start: int
    is_open: bool = True


def groups_in(program: Program, formulas: Mapping[fx.Node, Formula]) -> list[CallGroup]:
    """Put each call that has a formula into a group, and return the groups in order."""
    return _Grouper(program, formulas).run()


def _moves_weights_or_gradients(node: fx.Node) -> bool:
    """Such a collective starts early or ends late, and so does not need the calls beside it."""
    if not (resharding := meta_of(node).resharding):
        return False
    readers = (reader for item in node.users for reader in item.users)
    is_last = all(x.op == "output" or x.target is pipeline_ops.accumulate for x in readers)
    return is_last or all(map(is_weight, resharding.values))


class _Grouper:
    def __init__(self, program: Program, formulas: Mapping[fx.Node, Formula]) -> None:
        self._program, self._formulas = program, formulas
        self._position = {node: index for index, node in enumerate(program.graph.nodes)}
        self._group_of: dict[fx.Node, CallGroup] = {}
        #: For a value in memory, this is the last fused call that has read all of it.
        self._last_reader: dict[fx.Node, fx.Node] = {}
        self._passed = 0
        #: No call moves across the fence. None moves above a collective that it could hide.
        self._fence = self._last_collective = -1

    def run(self) -> list[CallGroup]:
        backward = False
        for node in (x for x in self._program.calls() if memory.viewed(x) is None):
            meta = meta_of(node)
            if meta.backward != backward or node.target is pipeline_ops.pause:
                self._fence, backward = self._position[node], meta.backward
            if node in self._formulas:
                self._place(node)
                continue
            self._close(map(self._maker, node.all_input_nodes))
            if _moves_weights_or_gradients(node):
                continue
            self._passed += 1
            if meta.resharding:
                self._last_collective = self._position[node]
        return sorted({*self._group_of.values()}, key=self._slot)

    def _place(self, node: fx.Node) -> None:
        frame = self._formulas[node].frame
        own = self._group_of[node] = CallGroup([node], rows_in(frame), node, self._passed)
        makers = [self._maker(each) for each in node.all_input_nodes]
        apart = [self._maker(x) for x in node.all_input_nodes if not self._is_streamed(x)]
        whole = [under_views(x) for x in node.all_input_nodes if type_of(x).shape == frame]
        siblings = [self._group_of[self._last_reader[x]] for x in whole if x in self._last_reader]
        self._last_reader |= dict.fromkeys(whole, node)
        closed = []
        for group in dict.fromkeys(x for x in (*makers, *siblings) if x and x not in apart):
            if self._may_merge(own, group):
                closed += [group] * (not group.is_open)
                own = self._merged(own, group) if group.is_open else own
        self._close(each for each in makers if each and self._group_of[each.anchor] is not own)
        for group in closed:
            if self._may_merge(own, group) and self._may_move_up(node, group):
                self._merged(group, own)
                return

    def _may_merge(self, own: CallGroup, other: CallGroup) -> bool:
        return (
            own.rows == other.rows
            and self._slot(other) >= self._fence
            and self._passed - other.start <= _MOST_PASSED
            and len(own.calls) + len(other.calls) <= _MOST_CALLS
        )

    def _may_move_up(self, node: fx.Node, group: CallGroup) -> bool:
        """Tell whether all that a call's own group needs is known by the time of a closed one."""
        own, slot = self._group_of[node], self._slot(group)

        def is_known(value: fx.Node, reader: fx.Node) -> bool:
            maker = self._maker(value)
            if maker is own or (maker is group and reader is node):
                return True
            return self._position[maker.anchor if maker else under_views(value)] < slot

        operands = ((value, reader) for reader in own.calls for value in reader.all_input_nodes)
        return slot > self._last_collective and all(is_known(*each) for each in operands)

    def _merged(self, staying: CallGroup, joining: CallGroup) -> CallGroup:
        staying.calls = sorted([*staying.calls, *joining.calls], key=self._position.__getitem__)
        staying.start = min(staying.start, joining.start)
        self._group_of |= dict.fromkeys(joining.calls, staying)
        return staying

    def _is_streamed(self, value: fx.Node) -> bool:
        """Tell whether a kernel that computes a value has each of its rows at hand in turn."""
        while keeps_rows(value):
            value = value.all_input_nodes[0]
        call, index = origin_of(value)
        if call not in self._formulas or index in self._formulas[call].final:
            return False
        source = call.all_input_nodes[0]  # A clone may store its rows in another order.
        is_reordered = source.target is torch.ops.aten.permute.default and keeps_rows(source)
        return not (is_reordered and self._maker(source))

    def _maker(self, value: fx.Node) -> CallGroup | None:
        return self._group_of.get(origin_of(under_views(value))[0])

    def _slot(self, group: CallGroup) -> int:
        return self._position[group.anchor]

    @staticmethod
    def _close(groups: Iterable[CallGroup | None]) -> None:
        for group in filter(None, groups):
            group.is_open = False
