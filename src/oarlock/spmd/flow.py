"""A program as the planner sees it: who reads what, and which cuts can reach each operator."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from torch import fx

from oarlock.graph import pipeline_ops
from oarlock.graph.program import Program, TensorType, name_of, operands, origin_of, result_types
from oarlock.spmd.placement import REPLICATED, Cut
from oarlock.spmd.rules import rule_of
from oarlock.spmd.rules.rule import Op, Option, Rule

Value: TypeAlias = tuple[fx.Node, int]
"""A node, and which of its results."""


class Use(NamedTuple):
    node: fx.Node
    slot: int


class Flow:
    """An input of the program counts as an operator that takes its gradient and its new value.

    So its `Option` says where it is updated, where it is kept, and again where it is kept.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs = [node for node in program.inputs.values() if node.meta["type"]]
        self.ops = {node: Op(node) for node in program.calls()}
        self.rules: dict[fx.Node, Rule | None] = {
            node: rule_of(op) for node, op in self.ops.items()
        }
        self.nodes = [*self.inputs, *self.ops]
        self.reads: dict[fx.Node, Sequence[Value | None]] = {}
        results, *tables = program.outputs
        for node in self.inputs:
            fed_back = (table.get(node.meta["key"]) for table in tables)
            self.reads[node] = [None if each is None else origin_of(each) for each in fed_back]
        for node in self.ops:
            self.reads[node] = [origin_of(each) for _, each in operands(node)]
        #: What the step returns, which every rank gets whole.
        self.results = [origin_of(each) for each in results]
        self.uses: dict[Value, list[Use]] = defaultdict(list)
        for node, values in self.reads.items():
            for slot, value in enumerate(values):
                if value is not None:
                    self.uses[value].append(Use(node, slot))
        self._constants: set[fx.Node] = set()
        for node in self.ops:
            if "draw" not in node.meta and all(
                x[0] in self._constants for x in self.reads[node] if x
            ):
                self._constants.add(node)

    def replicated(self, node: fx.Node) -> Option:
        return self.ops[node].replicated if node in self.ops else kept_as(REPLICATED, REPLICATED)

    def partials(self, node: fx.Node) -> list[Option]:
        return rule.partials(self.ops[node]) if (rule := self.rules[node]) else []

    def spread(self, seeds: Iterable[tuple[Value, Cut]]) -> dict[fx.Node, list[Option]]:
        """The options that follow from these cuts, forwards and backwards through the rules."""
        options: dict[fx.Node, dict[Option, None]] = defaultdict(dict)
        frontier = list(seen := dict.fromkeys(seeds))
        tried: set[tuple[fx.Node, int, object]] = set()
        while frontier:
            value, cut = frontier.pop()
            producer, index = value
            # One `arange` serves for both rows and positions, if there are as many of each.
            onward = () if producer in self._constants else self.uses.get(value, ())
            for node, slot in (Use(producer, len(self.reads[producer]) + index), *onward):
                if (node, slot, cut) in tried or not (rule := self.rules.get(node)):
                    continue
                if (option := rule.cut(self.ops[node], slot, cut)) is None:
                    continue
                options[node][option] = None
                values = [*self.reads[node], *((node, i) for i in range(len(option.outputs)))]
                for at, (other, placement) in enumerate(zip(values, option.slots, strict=True)):
                    tried.add((node, at, placement))
                    if other and isinstance(placement, Cut) and (other, placement) not in seen:
                        seen[other, placement] = None
                        frontier.append((other, placement))
        return defaultdict(list, {node: sorted(each, key=str) for node, each in options.items()})

    def offers(self, node: fx.Node, option: Option) -> bool:
        """Whether the operator's rule vouches for an option that came from elsewhere."""
        op, rule = self.ops[node], self.rules[node]
        if option == op.replicated:
            return True
        if rule is None or (len(option.inputs), len(option.slots)) != (
            len(op.names),
            len(op.types),
        ):
            return False
        for slot, (cut, type) in enumerate(zip(option.slots, op.types, strict=True)):
            if isinstance(cut, Cut):
                fits = type and cut.dim < len(type.shape) and cut.fits(type.shape[cut.dim])
                return bool(fits) and rule.cut(op, slot, cut) == option
        return option in rule.partials(op)

    def without_rules(self) -> list[str]:
        """Those that take tensors. Others, such as `arange`, have nothing to gather."""
        bare = (node for node, rule in self.rules.items() if not rule and self.reads[node])
        return sorted({name_of(x.target) for x in bare if x.target not in pipeline_ops.STATEFUL})


def kept_as(stored: object, updated: object) -> Option:
    return Option((updated, stored), (stored,))  # type: ignore[arg-type]


def type_of_value(value: Value) -> TensorType:
    return result_types(value[0])[value[1]]  # type: ignore[return-value]
