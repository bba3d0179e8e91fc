"""A GPU's attention hands its backward a seed, which holds only if both are sharded alike."""

from torch import fx

from oarlock.graph.kernels.attention import has_fused_dropout
from oarlock.graph.program import meta_of, origin_of
from oarlock.spmd.placement import GroupedShard
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.use_def import UseDefGraph


def shard_dropout_alike(use_def: UseDefGraph, axes: list[dict[str, OperatorStrategy]]) -> None:
    """Shard the queries of every call that has a draw's mask as the first such call does."""
    first: dict[int | None, fx.Node] = {}
    for node in filter(has_fused_dropout, use_def.ops):
        op, rule = use_def.ops[node], use_def.rules[node]
        forward = origin_of(op["out"])[0] if op["out"] else node
        leader = first.setdefault(meta_of(forward).draw, forward)
        for strategies in axes:
            queries, strategy = strategies[leader.name].inputs[0], op.replicated
            if rule and isinstance(queries, GroupedShard):
                found = rule.strategy_for(op, op.index("query"), queries)
                assert found, "Backward can be sharded in every way that forward can."
                strategy = found
            strategies[node.name] = strategy
