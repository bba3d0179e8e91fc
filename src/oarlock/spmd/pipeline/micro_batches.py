"""Rewrites a step on the whole batch as one on a micro-batch, whose runs add up to the same.

Time is treated as one more axis of the mesh. Given each operator's option along it, a cut value is
a micro-batch's rows, and a partial one is summed as the micro-batches pass. So a mean is divided by
the whole batch's count, however many tokens each micro-batch has. What needs such a sum waits for
the last micro-batch, and what follows from the whole batch alone is computed by the first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from oarlock.base.errors import PlanError
from oarlock.graph.capture.builder import is_zeros
from oarlock.graph.kernels import ops, pipeline_ops
from oarlock.graph.program import (
    InputRole,
    NodeMeta,
    Outputs,
    Program,
    RunsOn,
    TensorType,
    Value,
    is_item,
    is_random,
    meta_of,
    name_of,
    origin_of,
    result_types,
    role_of,
    runs_on,
    type_of,
    update_meta,
)
from oarlock.graph.sizes import Size, quotient
from oarlock.spmd.placement import PARTIAL, REPLICATED, GroupedShard, MeshCoordinate, Placement
from oarlock.spmd.rules.rule import LocalCall, OperatorStrategy
from oarlock.spmd.use_def import UseDefGraph, type_of_value

aten = torch.ops.aten

_LIKELIHOOD_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
#: BatchNorm's operators that take sums over the batch.
_NORMALISING = (ops.channel_statistics, ops.normalize_backward)


class SampleMixingError(PlanError):
    """The gradient of one row depends on the results of the others."""


@dataclass(frozen=True)
class MicroBatchedStep:
    program: Program
    #: False if BatchNorm sees only its own micro-batch.
    is_exact: bool


def with_separable_sums(program: Program) -> Program:
    """A copy, in which a loss's count of tokens and the terms of a tied gradient stand alone."""
    program = program.copy()
    for node in list(program.calls()):
        where = meta_of(node).position()
        with program.graph.inserting_before(node):
            if node.target in _LIKELIHOOD_LOSSES and node.kwargs["reduction"]:
                for item in [each for each in node.users if each.args[1] == 1]:
                    given = {
                        name: node.kwargs[name] for name in ("target", "weight", "ignore_index")
                    }
                    given["dtype"] = type_of(item).dtype
                    total = program.add(ops.total_weight, given, type_of(item), where)
                    program.replace(item, total)
            elif node.target is ops.add_rows and not is_zeros(table := node.kwargs["table"]):  # type: ignore[arg-type]
                type = type_of(node)
                blank = {"size": [*type.shape], "fill_value": 0, "dtype": type.dtype}
                blank["device"] = torch.device(program.device_type)
                zeros = program.add(aten.full.default, blank, type, where)
                rows = program.add(ops.add_rows, {**node.kwargs, "table": zeros}, type, where)
                terms = {"self": table, "other": rows, "alpha": 1}
                program.replace(node, program.add(aten.add.Tensor, terms, type, where))
    program.remove_unused()
    return program


def in_micro_batches(
    use_def: UseDefGraph, strategies: Mapping[str, OperatorStrategy], count: int
) -> MicroBatchedStep:
    """`strategies` cut the batch into `count` parts.

    The program is that of the first, which is the largest. If `count` is a symbol, so are the sizes
    that differ between them.
    """
    index = Size.opaque(pipeline_ops.INDEX, 0) if isinstance(count, Size) else 0
    return _Rewriter(use_def, strategies, _MicroBatchCoordinate((count,), (index,))).run()


class _MicroBatchCoordinate(MeshCoordinate):
    def _run(self, shard: GroupedShard, axis: int) -> tuple[int, int]:
        where = shard.units, self.mesh[axis], self.indices[axis]
        if shard.units == where[1]:
            return where[2], 1
        return pipeline_ops.samples_before(*where), pipeline_ops.samples_in(*where)


class _Rewriter:
    def __init__(
        self,
        use_def: UseDefGraph,
        strategies: Mapping[str, OperatorStrategy],
        coordinate: MeshCoordinate,
    ) -> None:
        self._use_def, self._strategies, self._count = use_def, strategies, coordinate.mesh[0]
        self._coordinate, self._program = coordinate, Program()
        self._made: dict[Value, tuple[Placement, fx.Node]] = {}
        self._converted: dict[tuple[Any, ...], fx.Node] = {}
        #: BatchNorm's statistics, and what follows from them alone: whole, but each micro-batch's.
        self._own: set[fx.Node] = set()
        #: What follows from the whole batch, or from a draw for all of it, and from no weight.
        self._prologue: set[fx.Node] = set()
        self._with_weights: set[fx.Node] = set()
        self._feed_gradients = _ancestors(*use_def.program.outputs.gradients.values())
        self._terms = _terms_of_shared_weights(use_def.program)

    def run(self) -> MicroBatchedStep:
        program, (results, gradients, updates) = self._program, self._use_def.program.outputs
        program.device_type = self._use_def.program.device_type
        for node in self._use_def.inputs:
            made = program.add_input(meta_of(node).key, role_of(node), type_of(node))
            self._made[node, 0] = REPLICATED, made
            self._prologue.update([made] * (meta_of(node).role is InputRole.BATCH))
            self._with_weights.update([made] * (meta_of(node).role is InputRole.PARAMETER))
        ending, summed = {*results, *updates.values()}, {*gradients.values(), *self._terms}
        finals = {}
        for node in self._use_def.program.graph.nodes:
            if node in self._use_def.ops:
                self._emit(node)
            if node in summed or node in ending:
                finals[node] = self._whole(origin_of(node), is_gradient=node in summed)
            if node in self._terms:
                self._made[node, 0] = REPLICATED, finals[node]
        tables = ({key: finals[x] for key, x in table.items()} for table in (gradients, updates))
        program.finish(Outputs([finals[each] for each in results], *tables))
        program.remove_unused()
        return MicroBatchedStep(program, not self._own)

    def _emit(self, node: fx.Node) -> None:
        op, strategy = self._use_def.ops[node], self._strategies[node.name]
        reads: Any = self._use_def.reads[node]
        wanted = list(zip(reads, strategy.inputs, strict=True))
        if waits := any(self._must_wait(node, *each) for each in wanted):
            strategy = op.replicated
            operands = [self._whole(value, node) for value in reads]
        else:
            operands = [self._as(node, *each) for each in wanted]
        given = iter(operands)
        slots = [(each,) for each in strategy.slots]
        local = LocalCall(
            op, self._coordinate, slots, dict(fx.map_arg(node.kwargs, lambda _: next(given)))
        )
        target, arguments = (
            rule.localize(local) if (rule := self._use_def.rules[node]) else local.call()
        )
        types = [
            each and each._replace(shape=self._coordinate.shape(each.shape, (placement,)))
            for each, placement in zip(result_types(node), strategy.outputs, strict=True)
        ]
        is_single = isinstance(meta_of(node).type, TensorType)
        meta = meta_of(node)
        if not waits and _is_cast_of_parameter(target, arguments):
            self._made[node, 0] = REPLICATED, self._working_copy(arguments, types[0], meta)
            return
        made = self._program.add(target, arguments, types[0] if is_single else types, meta)
        values = [made] if is_single else [self._program.item(made, i) for i in range(len(types))]
        for index, pair in enumerate(zip(strategy.outputs, values, strict=True)):
            self._made[node, index] = pair
        if not self._with_weights.isdisjoint(operands):
            self._with_weights.update(values)
        if waits:
            update_meta(made, runs_on=RunsOn.LAST)
        elif strategy == op.replicated:
            self._classify(made, operands, values)

    def _classify(self, made: fx.Node, operands: list[fx.Node], values: list[fx.Node]) -> None:
        """An operator that is the same for all micro-batches may be left to the first."""
        is_prologue = (
            not self._prologue.isdisjoint(operands) and values[0] not in self._with_weights
        )
        if not self._own.isdisjoint(operands):
            self._own.update(values)
        elif self._count > 1 and (is_prologue or is_random(made)):
            update_meta(made, runs_on=RunsOn.FIRST)
            self._prologue.update(values)

    def _must_wait(self, user: fx.Node, value: Value, wanted: Placement) -> bool:
        held, node = self._made[value]
        if runs_on(node) is RunsOn.LAST:
            return True
        if held is REPLICATED:
            return wanted is PARTIAL and not type_of(node).dtype.is_floating_point
        return held != wanted and not (user.target in _NORMALISING and held is PARTIAL)

    def _as(self, user: fx.Node, value: Value, wanted: Placement) -> fx.Node:
        held, node = self._made[value]
        type = type_of(node)
        if held == wanted or (wanted is PARTIAL and is_zeros(node)):
            return node
        if isinstance(wanted, GroupedShard):
            rows = {"tensor": node, **wanted._asdict()}
            type = type._replace(shape=self._coordinate.shape(type.shape, (wanted,)))
            return self._once(pipeline_ops.share, rows, type, user)
        factor = quotient(1, self._count) if wanted is PARTIAL else self._samples_over_own()
        scaled = self._scaled(node, factor, user)
        self._own.update([scaled] * (held is PARTIAL))
        return scaled

    def _whole(
        self, value: Value, user: fx.Node | None = None, is_gradient: bool = False
    ) -> fx.Node:
        """The value that the whole batch has, for the last micro-batch to read."""
        (held, node), type, source = self._made[value], type_of_value(value), value[0]
        if runs_on(node) is RunsOn.LAST:
            return node
        if isinstance(held, GroupedShard):
            if is_gradient or user in self._feed_gradients:
                raise SampleMixingError(self._how_rows_mix(user or source))
            rows = {"tensor": node, **held._asdict()}
            return self._once(pipeline_ops.concatenate, rows, type, source, when=RunsOn.LAST)
        if held is REPLICATED and not (is_gradient or node in self._own):
            return node
        if held is REPLICATED and self._count > 1:
            node = self._scaled(node, quotient(1, self._count), source)
        if node.target is aten._to_copy.default and type_of(node).dtype.is_floating_point:
            node = node.kwargs["self"]  # type: ignore[assignment]
        terms = {"tensor": node, "dtype": type.dtype}
        return self._once(pipeline_ops.accumulate, terms, type, source, when=RunsOn.LAST)

    def _samples_over_own(self) -> float:
        """BatchNorm divides its sums by the whole batch's count, so they are scaled to match."""
        slots = (x for strategy in self._strategies.values() for x in strategy.slots)
        shard = next(each for each in slots if isinstance(each, GroupedShard))
        own = self._coordinate.shape([shard.units], (GroupedShard(0, 1, shard.units),))[0]
        return quotient(shard.units, own)

    def _scaled(self, node: fx.Node, factor: float, beside: fx.Node) -> fx.Node:
        return self._once(aten.mul.Tensor, {"self": node, "other": factor}, type_of(node), beside)

    def _working_copy(self, arguments: dict[str, Any], type: Any, meta: NodeMeta) -> fx.Node:
        """A weight is cast once a step, and the cast is what ZeRO gathers."""
        if (key := (arguments["self"], type)) not in self._converted:
            meta = meta._replace(runs_on=RunsOn.FIRST, is_working_copy=True, backward=False)
            with self._program.graph.inserting_after(arguments["self"]):  # to be gathered early
                made = self._program.add(aten._to_copy.default, arguments, type, meta)
            self._converted[key] = made
            self._with_weights.add(made)
        return self._converted[key]

    def _once(
        self,
        target: Any,
        arguments: dict[str, Any],
        type: TensorType,
        beside: fx.Node,
        when: RunsOn = RunsOn.EVERY,
    ) -> fx.Node:
        if (key := (target, *arguments.values())) not in self._converted:
            where = (
                meta_of(beside).position()._replace(layer=meta_of(beside).layer or "", runs_on=when)
            )
            self._converted[key] = made = self._program.add(target, arguments, type, where)
            self._with_weights.update([made] * (made.all_input_nodes[0] in self._with_weights))
        return self._converted[key]

    def _how_rows_mix(self, node: fx.Node) -> str:
        waiting = (x for x in self._program.calls() if runs_on(x) is RunsOn.LAST)
        first = next((x for x in waiting if x.target not in pipeline_ops.COLLECTING), node)
        return (
            f"The step cannot run in {int(self._count)} micro-batches: {name_of(first.target)} in "
            f"{meta_of(first).layer or 'forward or the loss'} needs all rows of the batch, "
            "and the gradients depend on it. Use one micro-batch, with gradient_merge if each part "
            "of the batch may have a loss of its own."
        )


def _is_cast_of_parameter(target: Any, arguments: Mapping[str, Any]) -> bool:
    if target is not aten._to_copy.default or (source := arguments["self"]).op != "placeholder":
        return False
    return meta_of(source).role is InputRole.PARAMETER


def _ancestors(*nodes: fx.Node) -> set[fx.Node]:
    found, frontier = set(nodes), list(nodes)
    while frontier:
        new = set(frontier.pop().all_input_nodes) - found
        found |= new
        frontier += new
    return found


def _terms_of_shared_weights(program: Program) -> set[fx.Node]:
    """Summed where they are made, they cross between stages once a step, not once a micro-batch."""
    terms: set[fx.Node] = set()
    for gradient in program.outputs.gradients.values():
        operands = gradient.all_input_nodes if gradient.target is aten.add.Tensor else []
        is_plain = all(len(x.users) == 1 and not is_item(x) for x in operands)
        if (
            len(operands) == 2
            and is_plain
            and all(type_of(x) == type_of(gradient) for x in operands)
        ):
            terms.update(operands)
    return terms
