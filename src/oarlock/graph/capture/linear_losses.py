"""This pass replaces a projection and its cross-entropy with one operator, which keeps no logits.

The loss's gradient seldom depends on the loss, as that of a mean does not. It is then computed
beforehand, and the operator gives the projection's gradients along with the loss. Otherwise
backward calls the operator again.
"""

from typing import Any

import torch
from torch import fx

from oarlock.graph.capture.builder import Builder
from oarlock.graph.capture.loss_patterns import Backward, LinearLoss, Step, linear_loss_at
from oarlock.graph.kernels import linear_loss, ops
from oarlock.graph.kernels.linear_loss import LOSSES, OF_BIAS, OF_HIDDEN, OF_WEIGHT, SMOOTHING
from oarlock.graph.program import (
    Program,
    TensorType,
    ancestors,
    meta_of,
    origin_of,
    type_of,
    update_meta,
)

aten = torch.ops.aten

_RETYPING = (aten.reshape.default, aten._to_copy.default)


def fuse_linear_losses(program: Program, device: torch.device) -> None:
    for node in list(program.calls()):
        if found := linear_loss_at(node, device):
            _LossRewrite(program, found).run()
            program.remove_unused()


class _LossRewrite:
    def __init__(self, program: Program, found: LinearLoss) -> None:
        self._program, self._found, self._builder = program, found, Builder(program)
        self._where = meta_of(found.loss).position()
        (shape, dtype), dim = type_of(found.steps[-1].node), found.steps[-1].dim
        self._rows, self._classes = (*shape[:dim], *shape[dim + 1 :]), shape[dim]
        self._width, narrow = type_of(found.hidden).shape[1], type_of(found.hidden).dtype
        self._dtype = torch.promote_types(torch.promote_types(dtype, narrow), torch.float32)
        self._types = {
            **dict.fromkeys((LOSSES, SMOOTHING), TensorType(self._rows, self._dtype)),
            OF_HIDDEN: TensorType((*self._rows, self._width), narrow),
            OF_WEIGHT: TensorType((self._classes, self._width), self._dtype),
            OF_BIAS: TensorType((self._classes,), self._dtype),
        }
        #: These dims move the classes to the end.
        self._order = [*(each for each in range(len(shape)) if each != dim), dim]

    def run(self) -> None:
        found, graph = self._found, self._program.graph
        self._builder.context = self._where
        with graph.inserting_before(min(filter(None, (found.loss, found.smoothing)))):
            call = self._call(self._arguments(), [LOSSES, SMOOTHING][: 1 + bool(found.smoothing)])
            self._replace_losses(call)
        if backward := found.backward:
            end = backward.steps[-1].node
            self._builder.context = later = meta_of(end).position()
            with graph.inserting_before(end):
                given, wanted = self._given_gradients(backward), sorted(backward.gradients)
                if call in ancestors(*filter(None, given.values())):
                    differentiating = self._call({**call.kwargs, **given}, wanted)
                else:
                    self._extend(differentiating := call, given, wanted)
                self._replace_hidden_gradient(differentiating, backward)
            # A pipeline adds these to its sums at once, and need not keep them for backward.
            self._builder.context = self._where if differentiating is call else later
            with graph.inserting_before(differentiating.next):
                self._replace_weight_gradients(differentiating, backward)
        self._move_operands_before(call)

    def _arguments(self) -> dict[str, Any]:
        found = self._found
        hidden = self._permuted(self._replayed(found.hidden, found.steps), self._order)
        return {
            "hidden": hidden,
            "weight": self._permuted(found.transposed_weight, [1, 0]),
            "bias": found.bias and self._builder.reshaped(found.bias, (self._classes,)),
            "target": self._builder.reshaped(found.target, self._rows),
            "class_weights": found.loss.kwargs.get("weight"),
            "of_losses": None,
            "of_smoothing": None,
            "ignore_index": found.loss.kwargs.get("ignore_index"),
            "scale": found.scale,
            "cap": found.cap,
            "classes": self._classes,
            "dtype": self._dtype,
        }

    def _call(self, arguments: dict[str, Any], wanted: list[int]) -> fx.Node:
        meta = self._builder.context
        if not meta.backward:  # The projection's module remains a layer, which owns the weight.
            meta = meta._replace(layer=meta_of(self._found.steps[0].node).layer)
        target, arguments = linear_loss.linear_cross_entropy, arguments | {"wanted": wanted}
        return self._program.add(target, arguments, self._result_types(wanted), meta)

    def _extend(self, call: fx.Node, given: dict[str, Any], wanted: list[int]) -> None:
        wanted = [*call.kwargs["wanted"], *wanted]  # type: ignore[misc]
        call.kwargs = {**call.kwargs, **given, "wanted": wanted}
        update_meta(call, type=self._result_types(wanted))

    def _result_types(self, wanted: list[int]) -> list[TensorType | None]:
        return [type if index in wanted else None for index, type in self._types.items()]

    def _replace_losses(self, call: fx.Node) -> None:
        loss, smoothing, losses = self._found.loss, self._found.smoothing, self._item(call, LOSSES)
        if smoothing:
            self._replace(smoothing, self._negated(self._item(call, SMOOTHING)))
        if loss.target is aten.gather.default:
            self._replace(loss, self._negated(losses))
            return
        if loss.kwargs["reduction"]:  # Capture has made a mean into a sum and a division.
            total = {"self": losses, "dim": None, "keepdim": False, "dtype": None}
            losses = self._builder.add(aten.sum.dim_IntList, total, TensorType((), self._dtype))
        for item in list(loss.users):
            self._replace(item, self._total_weight(item) if origin_of(item)[1] else losses)

    def _total_weight(self, item: fx.Node) -> fx.Node:
        given = {x: self._found.loss.kwargs[x] for x in ("target", "weight", "ignore_index")}
        return self._builder.add(
            ops.total_weight, given | {"dtype": type_of(item).dtype}, type_of(item)
        )

    def _given_gradients(self, backward: Backward) -> dict[str, Any]:
        start: Any = backward.steps[0].node
        if start.target is aten.scatter_add.default:
            gradient = self._negated(start.kwargs["src"])
        else:
            gradient = start.kwargs.get("gradient") or start.kwargs["grad_output"]
        if start.kwargs.get("reduction") == ops.MEAN:
            mean = {"self": gradient, "other": start.kwargs["total_weight"]}
            gradient = self._builder.add(aten.div.Tensor, mean, type_of(gradient))
        of_smoothing = None
        if backward.of_smoothing:
            value, divisor = backward.of_smoothing
            quotient = {"self": value, "other": -divisor}
            of_smoothing = self._builder.add(aten.div.Tensor, quotient, type_of(value))
        return {
            name: each
            and (self._builder.reshaped(each, self._rows) if type_of(each).shape else each)
            for name, each in {"of_losses": gradient, "of_smoothing": of_smoothing}.items()
        }

    def _replace_hidden_gradient(self, call: fx.Node, backward: Backward) -> None:
        if old := backward.gradients.get(OF_HIDDEN):
            dims = [*map(self._order.index, range(len(self._order)))]
            gradient = self._permuted(self._item(call, OF_HIDDEN), dims)
            self._replace(old, self._replayed(gradient, backward.steps))

    def _replace_weight_gradients(self, call: fx.Node, backward: Backward) -> None:
        for index in sorted(backward.gradients.keys() - {OF_HIDDEN}):
            new, old = self._item(call, index), backward.gradients[index]
            if index == OF_WEIGHT and old.kwargs["mat2"] is not self._found.hidden:
                new = self._permuted(new, [1, 0])
            # Autocast widens a gradient, which here has been summed wide to begin with.
            while len(old.users) == 1 and (user := next(iter(old.users))).target in _RETYPING:
                if user.target is aten._to_copy.default and type_of(user).dtype != self._dtype:
                    break
                old = user
            self._replace(old, new)

    def _move_operands_before(self, call: fx.Node) -> None:
        for node in sorted(each for each in ancestors(call) if each > call):
            if node.op == "call_function":
                update_meta(node, backward=False, layer=self._where.layer, span=self._where.span)
            call.prepend(node)

    def _replayed(self, value: fx.Node, steps: list[Step]) -> fx.Node:
        """Rearrange hidden states as these steps do the logits, or their gradients likewise."""
        for step in (each for each in steps if each.is_view):
            shape = [*type_of(step.node).shape]
            shape[step.dim] = self._width
            (operand, _), *others = step.node.kwargs.items()
            sized = {name: shape if name in ("shape", "input_sizes") else x for name, x in others}
            type = TensorType((*shape,), type_of(value).dtype)
            value = self._builder.add(step.node.target, {operand: value, **sized}, type)
        return value

    def _replace(self, old: fx.Node, new: fx.Node) -> None:
        self._program.replace(old, self._builder.converted(new, type_of(old)))

    def _item(self, call: fx.Node, index: int) -> fx.Node:
        with self._program.graph.inserting_before(call.next):
            return self._program.item(call, index)

    def _permuted(self, value: fx.Node, dims: list[int]) -> fx.Node:
        shape, dtype = type_of(value)
        type = TensorType(tuple(shape[each] for each in dims), dtype)
        return self._builder.add(aten.permute.default, {"self": value, "dims": dims}, type)

    def _negated(self, value: fx.Node) -> fx.Node:
        return self._builder.add(aten.neg.default, {"self": value}, type_of(value))
