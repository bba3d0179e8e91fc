"""Under ZeRO 3, the ranks exchange the rows that they look up in a large table, and not the table.

Each rank takes some of the table's columns, for the tokens of all ranks. That is exact, and sends
less than even a 16-bit copy of the table would. The gradient comes back the same way.
"""

import torch
from torch import fx

from oarlock.graph.kernels import ops, pipeline_ops
from oarlock.graph.program import InputRole, is_zeros, meta_of, role_of, type_of
from oarlock.planner.lowering.problem import ShardingProblem
from oarlock.spmd.placement import REPLICATED, GroupedShard, finest_shard
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.use_def import UseDefGraph

aten = torch.ops.aten

#: A smaller table is not worth the latency of the extra collectives.
_LEAST_ELEMENTS = 2**22


def look_up_by_columns(
    problem: ShardingProblem, axis: int, axes: list[dict[str, OperatorStrategy]]
) -> None:
    """Change the strategies of the lookups, and their gradients, where that halves the bytes."""
    use_def, ranks, strategies = problem.use_def, problem.mesh[axis], axes[axis]
    for table in (x for x in use_def.inputs if role_of(x) is InputRole.PARAMETER):
        shape = type_of(table).shape
        is_sharded = isinstance(strategies[table.name].outputs[0], GroupedShard)
        if not (is_sharded and len(shape) == 2 and type_of(table).numel >= _LEAST_ELEMENTS):
            continue
        calls = [each for each in _lookups(table) if _follows_batch(strategies[each.name])]
        tokens = sum(int(use_def.ops[each].type("indices").numel) for each in calls)
        columns = finest_shard(1, shape[1], ranks)
        if not (calls and columns and 2 * (shape[0] + tokens) <= ranks * shape[0]):
            continue
        for node in (*calls, *_gradient_of_lookup(use_def, table)):
            op, rule = use_def.ops[node], use_def.rules[node]
            others = (each[node.name] for each in axes if each is not strategies)
            if rule and all(each == op.replicated for each in others):
                slot = op.index("weight" if node in calls else 0)
                found = rule.strategy_for(op, slot, columns)
                strategies[node.name] = found or strategies[node.name]


def _follows_batch(strategy: OperatorStrategy) -> bool:
    return strategy.inputs[0] is REPLICATED and strategy.outputs[0] is not REPLICATED


def _lookups(table: fx.Node) -> list[fx.Node]:
    """Return the lookups in a table, or in its working copy, that nothing else gathers anyway."""
    copies = [each for each in table.users if meta_of(each).is_working_copy]
    found = []
    for source in (table, *copies):
        readers = [each for each in source.users if each not in copies]
        if all(each.target is aten.embedding.default for each in readers):
            found += readers
    return found


def _gradient_of_lookup(use_def: UseDefGraph, table: fx.Node) -> list[fx.Node]:
    """Return the calls that compute the table's gradient, if that comes from one lookup alone."""
    gradient = use_def.reads[table][0]
    if gradient and gradient[0].target is pipeline_ops.accumulate:
        gradient = use_def.reads[gradient[0]][0]
    if not gradient or gradient[0].target is not ops.add_rows:
        return []
    calls = [gradient[0].all_input_nodes[0], gradient[0]]
    return calls if is_zeros(calls[0]) and all(len(x.users) == 1 for x in calls) else []
