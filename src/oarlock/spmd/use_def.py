"""A program as the planner sees it: who reads what, and which cuts can reach each operator."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx

from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import (
    Program,
    TensorType,
    Value,
    is_random,
    meta_of,
    name_of,
    operands,
    origin_of,
    result_types,
)
from oarlock.spmd.placement import REPLICATED, GroupedShard
from oarlock.spmd.rules import rule_of
from oarlock.spmd.rules.rule import Op, OperatorStrategy, ShardingRule


class ValueUse(NamedTuple):
    node: fx.Node
    slot: int


class UseDefGraph:
    """An input of the program counts as an operator that takes its gradient and its new value.

    Its strategy says where it is updated, where it is stored, and again where it is stored.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs = [node for node in program.inputs.values() if meta_of(node).type]
        self.ops = {node: Op(node) for node in program.calls()}
        self.rules: dict[fx.Node, ShardingRule | None] = {
            node: rule_of(op) for node, op in self.ops.items()
        }
        self.nodes = [*self.inputs, *self.ops]
        self.reads: dict[fx.Node, Sequence[Value | None]] = {}
        results, *tables = program.outputs
        for node in self.inputs:
            fed_back = (table.get(meta_of(node).key) for table in tables)
            self.reads[node] = [None if each is None else origin_of(each) for each in fed_back]
        for node in self.ops:
            self.reads[node] = [origin_of(each) for _, each in operands(node)]
        #: What the step returns, which every rank gets whole.
        self.results = [origin_of(each) for each in results]
        self.uses: dict[Value, list[ValueUse]] = defaultdict(list)
        for node, values in self.reads.items():
            for slot, value in enumerate(values):
                if value is not None:
                    self.uses[value].append(ValueUse(node, slot))
        self._constants: set[fx.Node] = set()
        for node in self.ops:
            if not is_random(node) and all(x[0] in self._constants for x in self.reads[node] if x):
                self._constants.add(node)

    def replicated(self, node: fx.Node) -> OperatorStrategy:
        return (
            self.ops[node].replicated
            if node in self.ops
            else input_strategy(REPLICATED, REPLICATED)
        )

    def partials(self, node: fx.Node) -> list[OperatorStrategy]:
        return rule.partials(self.ops[node]) if (rule := self.rules[node]) else []

    def propagate(
        self, seeds: Iterable[tuple[Value, GroupedShard]]
    ) -> dict[fx.Node, list[OperatorStrategy]]:
        """The options that follow from these cuts, forwards and backwards through the rules."""
        strategies: dict[fx.Node, dict[OperatorStrategy, None]] = defaultdict(dict)
        frontier = list(seen := dict.fromkeys(seeds))
        tried: set[tuple[fx.Node, int, object]] = set()
        while frontier:
            value, shard = frontier.pop()
            producer, index = value
            # One `arange` serves for both rows and positions, if there are as many of each.
            onward = () if producer in self._constants else self.uses.get(value, ())
            for node, slot in (ValueUse(producer, len(self.reads[producer]) + index), *onward):
                if (node, slot, shard) in tried or not (rule := self.rules.get(node)):
                    continue
                if (strategy := rule.strategy_for(self.ops[node], slot, shard)) is None:
                    continue
                strategies[node][strategy] = None
                values = [*self.reads[node], *((node, i) for i in range(len(strategy.outputs)))]
                for at, (other, placement) in enumerate(zip(values, strategy.slots, strict=True)):
                    tried.add((node, at, placement))
                    if (
                        other
                        and isinstance(placement, GroupedShard)
                        and (other, placement) not in seen
                    ):
                        seen[other, placement] = None
                        frontier.append((other, placement))
        return defaultdict(list, {node: sorted(each, key=str) for node, each in strategies.items()})

    def offers(self, node: fx.Node, strategy: OperatorStrategy) -> bool:
        """Whether the operator's rule vouches for an option that came from elsewhere."""
        op, rule = self.ops[node], self.rules[node]
        if strategy == op.replicated:
            return True
        if rule is None or (len(strategy.inputs), len(strategy.slots)) != (
            len(op.names),
            len(op.types),
        ):
            return False
        for slot, (shard, type) in enumerate(zip(strategy.slots, op.types, strict=True)):
            if isinstance(shard, GroupedShard):
                fits = type and shard.dim < len(type.shape) and shard.fits(type.shape[shard.dim])
                return bool(fits) and rule.strategy_for(op, slot, shard) == strategy
        return strategy in rule.partials(op)

    def without_rules(self) -> list[str]:
        """Those that take tensors. Others, such as `arange`, have nothing to gather."""
        bare = (node for node, rule in self.rules.items() if not rule and self.reads[node])
        return sorted({name_of(x.target) for x in bare if x.target not in pipeline_ops.STATEFUL})


def input_strategy(stored: object, updated: object) -> OperatorStrategy:
    return OperatorStrategy((updated, stored), (stored,))  # type: ignore[arg-type]


def type_of_value(value: Value) -> TensorType:
    return result_types(value[0])[value[1]]  # type: ignore[return-value]
