"""Each operator that can be fused has a formula here, which computes a row of its results.

A formula computes in float32, and its results are then rounded to their dtypes, as in PyTorch. So a
value does not depend on the region in which it is computed.
"""

import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import fx

from oarlock.graph.fusion.rows import Shape, columns_taken, width_of
from oarlock.graph.fusion.writer import RowWriter, Term
from oarlock.graph.kernels import ops
from oarlock.graph.program import name_of, type_of
from oarlock.graph.sizes import is_symbolic


class RowCall(Protocol):
    """This is a call as its formula sees it."""

    writer: RowWriter
    #: This is the width of the rows that it works on, in C.
    width: str

    def __getitem__(self, name: str) -> Term:
        """Return an argument, which is a tensor or a number."""

    def term(self, argument: Any, is_per_row: bool = False) -> Term:
        """A tensor that `is_per_row` lacks the last dim."""


class Total(NamedTuple):
    """A result that is a total is the sum of a term over all rows."""

    term: Term


Results: TypeAlias = Sequence[Term | Total | None]


class Formula(NamedTuple):
    write: Callable[[RowCall], Results]
    #: The call works on rows of this shape.
    frame: Shape
    #: Each element of the result needs only the same element of each operand.
    is_pointwise: bool = False
    #: PyTorch's kernel gives the same bits, on any processor.
    is_exact: bool = False
    #: These results, by index, do not have the frame's rows, so the same kernel cannot read them.
    final: tuple[int, ...] = ()


def formula_for(node: fx.Node) -> Formula | None:
    """Return the call's formula, unless its operator or one of its arguments has none."""
    if node.target is ops.cross_entropy_backward:
        return _cross_entropy_backward(node)
    if getattr(node.target, "namespace", None) not in ("aten", "oarlock"):
        return None
    if (name := name_of(node.target)) in _OTHERS:
        return _OTHERS[name](node)
    if (template := _template(name, node.kwargs)) is None:
        return None
    fields = [*dict.fromkeys(x for _, x, _, _ in string.Formatter().parse(template) if x)]
    numbered = template.format(**{each: f"{{{index}}}" for index, each in enumerate(fields)})

    def write(call: RowCall) -> Results:
        return [call.writer.map(numbered, *(call[each] for each in fields))]

    return Formula(write, type_of(node).shape, is_pointwise=True, is_exact=name in _EXACT)


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXACT = {
    "_to_copy": "{self}",
    "clone": "{self}",
    "neg": "-{self}",
    "abs": "__builtin_fabsf({self})",
    "add.Tensor": "{self} + {other}",
    "sub.Tensor": "{self} - {other}",
    "rsub.Scalar": "{other} - {self}",
    "mul.Tensor": "{self} * {other}",
    "div.Tensor": "{self} / {other}",
    "relu": "{self} < 0 ? 0 : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "where.self": "{condition} != 0 ? {self} : {other}",
    "masked_fill.Scalar": "{mask} != 0 ? {value} : {self}",
    "masked_fill.Tensor": "{mask} != 0 ? {value} : {self}",
    "logical_not": "{self} == 0",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_or": "({self} != 0) | ({other} != 0)",
    **{
        f"{name}.{overload}": f"{{self}} {sign} {{other}}"
        for name, sign in _COMPARISONS.items()
        for overload in ("Scalar", "Tensor")
    },
}
_TEMPLATES = _EXACT | {
    **{name: f"{name}_of({{self}})" for name in ("exp", "expm1", "log", "log1p", "erf", "tanh")},
    "sqrt": "__builtin_sqrtf({self})",
    "rsqrt": "1 / __builtin_sqrtf({self})",
    "reciprocal": "1 / {self}",
    "sgn": "({self} > 0) - ({self} < 0)",
    "maximum": "larger({self}, {other})",
    "minimum": "smaller({self}, {other})",
    "sigmoid": "sigmoid({self})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "silu": "{self} / (1 + exp_of(-{self}))",
    "silu_backward": "{grad_output} * silu_slope({self})",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "leaky_relu_backward": "{self} > 0 ? {grad_output} : {grad_output} * {negative_slope}",
    "hardtanh": "smaller(larger({self}, {min_val}), {max_val})",
    "hardtanh_backward": "({self} <= {min_val}) | ({self} >= {max_val}) ? 0 : {grad_output}",
    "softplus": "softplus({self}, {beta}, {threshold})",
    "softplus_backward": "{grad_output} * softplus_slope({self} * {beta}, {threshold})",
    "mse_loss": "({self} - {target}) * ({self} - {target})",
    "mse_loss_backward": "2 * ({self} - {target}) * {grad_output}",
}
_POWERS = {
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: _TEMPLATES["sqrt"],
    -0.5: _TEMPLATES["rsqrt"],
    -1: _TEMPLATES["reciprocal"],
    -2: "1 / ({self} * {self})",
}
#: A template holds only if the call has these arguments at one of these values, or lacks them.
_ASSUMED = {
    "alpha": (1,),
    "reduction": (0,),
    "layout": (None, torch.strided),
    "pin_memory": (None, False),
    "memory_format": (None, torch.preserve_format, torch.contiguous_format),
}


def _template(name: str, given: Mapping[str, Any]) -> str | None:
    if any(each in given and given[each] not in values for each, values in _ASSUMED.items()):
        return None
    if name == "pow.Tensor_Scalar":
        return _POWERS.get(given["exponent"])
    if name in ("gelu", "gelu_backward"):
        function = "tanh_gelu" if given.get("approximate") == "tanh" else "gelu"
        slope = f"{{grad_output}} * {function}_slope({{self}})"
        return f"{function}({{self}})" if name == "gelu" else slope
    if name in ("clamp", "clamp_min", "clamp_max"):
        low = "{self}" if given.get("min") is None else "larger({self}, {min})"
        return low if given.get("max") is None else f"smaller({low}, {{max}})"
    return _TEMPLATES.get(name)


def _shape(node: fx.Node, name: str) -> Shape:
    return type_of(node.kwargs[name]).shape  # type: ignore[arg-type]


def _is_along_rows(node: fx.Node, frame: Shape) -> bool:
    return node.kwargs.get("dim", 0) in (-1, len(frame) - 1)


def _reduction(node: fx.Node) -> Formula | None:
    """A kernel reduces each row, or sums the rows, or does both."""
    frame, is_sum = _shape(node, "self"), name_of(node.target) != "amax"
    listed: Any = node.kwargs.get("dim") or range(len(frame))
    if not frame:
        return None
    dims, last = {each % len(frame) for each in listed}, len(frame) - 1
    is_total = dims != {last}
    if is_total and not (is_sum and dims >= {*range(last)}):
        return None

    def write(call: RowCall) -> Results:
        term = call["self"]
        if last in dims:
            term = call.writer.reduce("row_sum" if is_sum else "row_max", term, call.width)
        return [Total(term) if is_total else term]

    return Formula(write, frame, final=(0,) * (is_total or not node.kwargs.get("keepdim")))


def _softmax(node: fx.Node) -> Formula | None:
    name, frame = name_of(node.target), _shape(node, "self")

    def write(call: RowCall) -> Results:
        row = call.writer
        largest = row.reduce("row_max", call["self"], call.width)
        shifted = row.map("{0} - {1}", call["self"], largest)
        powers = row.map("exp_of({0})", shifted)
        total = row.reduce("row_sum", powers, call.width)
        if name == "_log_softmax":
            return [row.map("{0} - {1}", shifted, row.map("log_of({0})", total))]
        result = row.map("{0} * {1}", powers, row.map("1 / {0}", total))
        if name == "_safe_softmax":  # It gives zeros for a row that is all masked.
            result = row.map("{0} == -INFINITE ? 0 : {1}", largest, result)
        return [result]

    return Formula(write, frame) if _is_along_rows(node, frame) else None


def _softmax_backward(node: fx.Node) -> Formula | None:
    def write(call: RowCall) -> Results:
        row, terms = call.writer, (call["grad_output"], call["output"])
        if name_of(node.target) == "_log_softmax_backward_data":
            total = row.reduce("row_sum", terms[0], call.width)
            return [row.map("{0} - exp_of({1}) * {2}", *terms, total)]
        total = row.reduce("row_sum", row.map("{0} * {1}", *terms), call.width)
        return [row.map("({0} - {2}) * {1}", *terms, total)]

    frame = _shape(node, "output")
    return Formula(write, frame) if _is_along_rows(node, frame) else None


def _cross_entropy_backward(node: fx.Node) -> Formula:
    def write(call: RowCall) -> Results:
        row = call.writer
        target, gradient = (call.term(node.kwargs[x], True) for x in ("target", "gradient"))
        scale = row.map("{0} == {1} ? 0 : {2}", target, call["ignore_index"], gradient)
        terms = call["log_probabilities"], scale, Term("(float)j", call.width), target
        return [row.map("exp_of({0}) * {1} - ({2} == {3} ? {1} : 0)", *terms)]

    return Formula(write, type_of(node).shape)


def _mean(call: RowCall, term: Term) -> Term:
    total = call.writer.reduce("row_sum", term, call.width)
    return call.writer.map(f"{{0}} / {call.width}", total)


def _layer_norm(node: fx.Node) -> Formula | None:
    def write(call: RowCall) -> Results:
        row, mean = call.writer, _mean(call, call["input"])
        centred = row.map("{0} - {1}", call["input"], mean)
        variance = _mean(call, row.map("{0} * {0}", centred))
        scale = row.map("1 / __builtin_sqrtf({0} + {1})", variance, call["eps"])
        result = row.map("{0} * {1}", centred, scale)
        for name, template in (("weight", "{0} * {1}"), ("bias", "{0} + {1}")):
            result = row.map(template, result, call[name]) if node.kwargs[name] else result
        return [result, mean, scale]

    return Formula(write, _shape(node, "input")) if _normalizes_rows(node) else None


def _layer_norm_backward(node: fx.Node) -> Formula | None:
    def write(call: RowCall) -> Results:
        row, gradient, scale = call.writer, call["grad_out"], call["rstd"]
        normal = row.map("({0} - {1}) * {2}", call["input"], call["mean"], scale)
        of_normal = gradient
        if node.kwargs["weight"]:
            of_normal = row.map("{0} * {1}", gradient, call["weight"])
        means = _mean(call, of_normal), _mean(call, row.map("{0} * {1}", of_normal, normal))
        of_input = row.map("({0} - {3} - {1} * {4}) * {2}", of_normal, normal, scale, *means)
        return [of_input, Total(row.map("{0} * {1}", gradient, normal)), Total(gradient)]

    return Formula(write, _shape(node, "input"), final=(1, 2)) if _normalizes_rows(node) else None


def _normalizes_rows(node: fx.Node) -> bool:
    return len(node.kwargs["normalized_shape"]) == 1  # type: ignore[arg-type]


def _cat(node: fx.Node) -> Formula | None:
    tensors: Any = node.kwargs["tensors"]
    frame, widths = type_of(node).shape, [width_of(type_of(each).shape) for each in tensors]

    def write(call: RowCall) -> Results:
        return [call.writer.join([*zip(map(call.term, tensors), widths, strict=True)])]

    is_fixed = all(widths) and not is_symbolic(widths)
    return (
        Formula(write, frame, is_exact=True) if is_fixed and _is_along_rows(node, frame) else None
    )


def _slice_backward(node: fx.Node) -> Formula | None:
    frame, zero = type_of(node).shape, Term("0")
    if (columns := columns_taken(node, frame)) is None:
        return None

    def write(call: RowCall) -> Results:
        before, after = (zero, columns.start), (zero, frame[-1] - columns.stop)
        return [call.writer.join([before, (call["grad_output"], len(columns)), after])]

    return Formula(write, frame, is_exact=True)


_OTHERS: dict[str, Callable[[fx.Node], Formula | None]] = {
    **dict.fromkeys(("sum.dim_IntList", "amax"), _reduction),
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "cat": _cat,
    "slice_backward": _slice_backward,
}
