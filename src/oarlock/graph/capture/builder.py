"""The builder adds calls to a program in their simplest form, so that few operators need rules."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from oarlock.graph.kernels import ops, philox
from oarlock.graph.program import NodeMeta, Program, TensorType, is_zeros, meta_of, type_of

aten = torch.ops.aten
Arguments = dict[str, Any]

_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
)
_WITH_A_TENSOR = {
    getattr(aten, name).Scalar: getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")
}
#: With this argument at this value, an operator returns its input.
_NEUTRAL = {
    aten.add.Tensor: ("other", 0),
    aten.sub.Tensor: ("other", 0),
    aten.mul.Tensor: ("other", 1),
    aten.div.Tensor: ("other", 1),
    aten.pow.Tensor_Scalar: ("exponent", 1),
}


def canonical(
    target: Any, arguments: Arguments, before: TensorType, type: Any
) -> tuple[Any, Arguments]:
    """Spell each kind of view one way. Return a target and its arguments other than `self`."""
    others = {name: value for name, value in arguments.items() if name != "self"}
    if target in _IDENTITIES or target in _RESHAPES:
        return aten.reshape.default, {"shape": list(type.shape)}
    if target in (aten.t.default, aten.transpose.int):
        dims = [*range(len(before.shape))]
        first = others.get("dim0", 0)
        second = others.get("dim1", -1)
        if dims:
            dims[first], dims[second] = dims[second], dims[first]
        return aten.permute.default, {"dims": dims}
    if target is aten.permute.default:
        return target, {"dims": [dim % len(before.shape) for dim in others["dims"]]}
    if target is aten.expand.default:
        return target, {"size": list(type.shape), "implicit": False}
    if target in (aten.split.Tensor, aten.unsafe_split.Tensor):
        sizes = [each.shape[others["dim"]] for each in type]
        return aten.split_with_sizes.default, {"split_sizes": sizes, "dim": others["dim"]}
    return _WITH_A_TENSOR.get(target, target), others


class Builder:
    """A builder simplifies each call as it is added, and reuses a node for a repeated call."""

    def __init__(self, program: Program | None = None) -> None:
        self.program = program or Program()
        #: Each new node gets this metadata.
        self.context = NodeMeta(layer="")
        self._known: dict[Hashable, fx.Node] = {}

    def update_context(self, **changes: Any) -> None:
        self.context = self.context._replace(**changes)

    def begin_backward(self) -> None:
        # If backward computes something again, it does so to save memory, so nothing is reused.
        self._known.clear()
        self.context = NodeMeta(backward=True, span=self.context.span)

    def add(self, target: Any, arguments: Arguments, type: Any, draw: int | None = None) -> fx.Node:
        if isinstance(source := arguments.get("self"), fx.Node):
            target, others = canonical(target, arguments, type_of(source), type)
            arguments = {"self": source, **others} if next(iter(arguments)) == "self" else arguments
        if (simplify := _SIMPLIFIERS.get(target)) and (simpler := simplify(self, arguments, type)):
            return simpler
        if target in _NEUTRAL and isinstance(source, fx.Node) and type_of(source) == type:
            name, neutral = _NEUTRAL[target]
            if not isinstance(arguments[name], fx.Node) and arguments[name] == neutral:
                return source
        if draw is not None:
            return self.program.add(target, arguments, type, self.context._replace(draw=draw))
        if target is aten.full.default:  # It is cheaper to make again than to keep.
            return self.program.add(target, arguments, type, self.context)
        if (key := (target, repr(arguments))) not in self._known:
            self._known[key] = self.program.add(target, arguments, type, self.context)
        return self._known[key]

    def reshaped(self, value: fx.Node, shape: tuple[int, ...]) -> fx.Node:
        arguments, type = {"self": value, "shape": [*shape]}, type_of(value)._replace(shape=shape)
        return self.add(aten.reshape.default, arguments, type)

    def converted(self, value: fx.Node, type: TensorType) -> fx.Node:
        """Reshape and cast a value to that type."""
        if type_of(value := self.reshaped(value, type.shape)) == type:
            return value
        return self.add(aten._to_copy.default, {"self": value, "dtype": type.dtype}, type)

    def item(self, node: fx.Node, index: int) -> fx.Node:
        if (key := (node, index)) not in self._known:
            self._known[key] = self.program.item(node, index)
        return self._known[key]


def _reshape(builder: Builder, arguments: Arguments, type: TensorType) -> fx.Node | None:
    source = arguments["self"]
    if source.target is aten.reshape.default:
        return builder.add(source.target, arguments | {"self": source.kwargs["self"]}, type)
    return _unless_changed(builder, arguments, type)


def _unless_changed(_: Builder, arguments: Arguments, type: TensorType) -> fx.Node | None:
    source: fx.Node = arguments.get("self") or arguments["grad_output"]
    return source if type_of(source) == type else None


def _permute(builder: Builder, arguments: Arguments, type: TensorType) -> fx.Node | None:
    source, dims = arguments["self"], arguments["dims"]
    if source.target is aten.permute.default:
        dims = [source.kwargs["dims"][dim] for dim in dims]
        return builder.add(source.target, {"self": source.kwargs["self"], "dims": dims}, type)
    return source if dims == sorted(dims) else None


def _cat(builder: Builder, arguments: Arguments, type: TensorType) -> fx.Node | None:
    """A cache starts from `tensor([])`, which `cat` ignores whatever the other shapes."""
    tensors = [each for each in arguments["tensors"] if type_of(each).numel]
    if len(tensors) == 1 and type_of(tensors[0]) == type:
        return tensors[0]  # type: ignore[no-any-return]
    if len(tensors) == len(arguments["tensors"]) or not tensors:
        return None
    if any(type_of(each).dtype != type.dtype for each in tensors):
        casts = ({"self": each, "dtype": type.dtype} for each in tensors)
        types = (type_of(each)._replace(dtype=type.dtype) for each in tensors)
        tensors = [
            builder.add(aten._to_copy.default, *each) for each in zip(casts, types, strict=True)
        ]
    return builder.add(aten.cat.default, arguments | {"tensors": tensors}, type)


def _add(builder: Builder, arguments: Arguments, type: TensorType) -> fx.Node | None:
    """A tied embedding's gradient goes straight into that of the output layer."""
    pair = arguments["self"], arguments["other"]
    are_alike = all(isinstance(x, fx.Node) and type_of(x) == type for x in pair)
    if arguments["alpha"] != 1 or not are_alike:
        return None
    for table, rows in (pair, pair[::-1]):
        if rows.target is ops.add_rows and is_zeros(rows.kwargs["table"]):
            return builder.add(ops.add_rows, {**rows.kwargs, "table": table}, type)
    return None


def _div(builder: Builder, arguments: Arguments, type: TensorType) -> fx.Node | None:
    """Dropout scales its mask, which is cheaper while the mask is being made."""
    mask, divisor = arguments["self"], arguments["other"]
    if getattr(mask, "target", None) is not philox.dropout_mask or isinstance(divisor, fx.Node):
        return None
    if mask.users or type_of(mask) != type or not divisor:
        return None
    scaled = {**mask.kwargs, "value": mask.kwargs["value"] / divisor}
    return builder.add(philox.dropout_mask, scaled, type, meta_of(mask).draw)


def _log_softmax_backward(
    builder: Builder, arguments: Arguments, type: TensorType
) -> fx.Node | None:
    loss, output = arguments["grad_output"], arguments["output"]
    if loss.target is not aten.nll_loss_backward.default or loss.kwargs["weight"] is not None:
        return None
    if len(type.shape) != 2 or arguments["dim"] not in (1, -1) or type_of(output) != type:
        return None
    gradient = loss.kwargs["grad_output"]
    if loss.kwargs["reduction"] == ops.MEAN:
        mean = {"self": gradient, "other": loss.kwargs["total_weight"]}
        gradient = builder.add(aten.div.Tensor, mean, type_of(gradient))
    fused = {"log_probabilities": output, "target": loss.kwargs["target"], "gradient": gradient}
    fused["ignore_index"] = loss.kwargs["ignore_index"]
    return builder.add(ops.cross_entropy_backward, fused, type)


_SIMPLIFIERS: dict[Any, Callable[[Builder, Arguments, Any], fx.Node | None]] = {
    aten.reshape.default: _reshape,
    aten.permute.default: _permute,
    aten.expand.default: _unless_changed,
    aten.slice.Tensor: _unless_changed,
    aten.slice_backward.default: _unless_changed,
    aten.cat.default: _cat,
    aten.add.Tensor: _add,
    aten.div.Tensor: _div,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}
