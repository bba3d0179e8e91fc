"""Operators that work on each element, along some dims, or that reduce some dims."""

from collections.abc import Sequence
from typing import Any

from oarlock.program import ops, turns
from oarlock.program.decompositions import ELEMENTWISE_LOSSES
from oarlock.spmd.rules.rule import Op, Rule, aten, rule

_LINEAR: dict[Any, Sequence[Sequence[str]]] = {
    **dict.fromkeys(aten("add.Tensor sub.Tensor"), (("self", "other"),)),
    **dict.fromkeys(aten("mul.Tensor"), (("self",), ("other",))),
    **dict.fromkeys(aten("div.Tensor neg clone alias _to_copy"), (("self",),)),
    turns.accumulate: (("tensor",),),
}
# PyTorch tags most others as pointwise.
_UNTAGGED = aten("""
    masked_fill.Scalar masked_fill.Tensor floor_divide rsub.Tensor lerp.Scalar
    leaky_relu leaky_relu_backward elu elu_backward softplus softplus_backward mish mish_backward
    hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward
    _prelu_kernel _prelu_kernel_backward native_dropout native_dropout_backward
    rand_like randn_like uniform normal_functional bernoulli
""")


@rule(*_LINEAR, *_UNTAGGED, *ELEMENTWISE_LOSSES)
def pointwise(op: Op) -> Rule:
    labels = op.labels()
    outputs = [labels] * (len(op.types) - len(op.names))
    linear = _LINEAR.get(op.target, ())
    return Rule(dict.fromkeys(op.names, labels), outputs, linear=linear, broadcasts=True)


@rule(*aten("full rand randn"), ops.dropout_mask)
def _factory(op: Op) -> Rule:
    return Rule({}, [op.labels()], sized="size")


def _dims(op: Op, name: str) -> list[int]:
    """The dims that it works along: all of them if it names none."""
    dims = op["dims"] if "dims" in op.arguments else op["dim"]
    ndim = len(op.shape(name))
    return [
        dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))
    ]


@rule(*aten("""
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumprod flip roll sort sort.stable topk glu glu_backward
    gather scatter.src scatter.value scatter_add
"""))  # fmt: skip
def _along_dims(op: Op) -> Rule:
    labels = op.labels(whole=_dims(op, op.names[0]))
    return Rule(dict.fromkeys(op.names, labels), [labels, labels])


@rule(*aten("tril triu"))
def _triangle(op: Op) -> Rule:
    return Rule({"self": (labels := op.labels(whole=[-1, -2]))}, [labels])


def _reduced(op: Op) -> list[int | None]:
    labels = op.labels("self", whole=_dims(op, "self"))
    return labels if op["keepdim"] else [each for each in labels if each is not None]


@rule(*aten("sum.dim_IntList"))
def _sum(op: Op) -> Rule:
    return Rule({"self": op.labels("self")}, [_reduced(op)], _dims(op, "self"), linear=[["self"]])


@rule(*aten("""
    amax amin max.dim min.dim argmax argmin any.dim all.dim logsumexp linalg_vector_norm
    var.correction std.correction var_mean.correction
"""))  # fmt: skip
def _reduction(op: Op) -> Rule:
    return Rule({"self": op.labels("self", whole=_dims(op, "self"))}, [_reduced(op)] * 2)
