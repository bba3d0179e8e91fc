"""Operators that only rearrange or pick elements."""

from typing import Any

import torch

from oarlock.program.program import type_of
from oarlock.spmd.rules.rule import Labels, Local, Op, Reshape, Rule, aten, rule

_LINEAR = [["self"]]


def _without(labels: Labels, dim: int) -> Labels:
    return [each for index, each in enumerate(labels) if index != dim % len(labels)]


@rule(*aten("reshape"))
def _reshape(_: Op) -> Rule:
    return Reshape({}, [], linear=_LINEAR, sized="shape")


@rule(*aten("permute"))
def _permute(op: Op) -> Rule:
    return Rule({"self": op.labels("self")}, [op["dims"]], linear=_LINEAR)


@rule(*aten("expand"))
def _expand(op: Op) -> Rule:
    return Rule({"self": op.labels()}, [op.labels()], broadcasts=True, sized="size")


@rule(*aten("repeat"))
def _repeat(op: Op) -> Rule:
    labels = op.labels(whole=[dim for dim, times in enumerate(op["repeats"]) if times != 1])
    return Rule({"self": labels}, [labels])


@rule(*aten("slice.Tensor slice_scatter"))
def _slice(op: Op) -> Rule:
    labels = op.labels(whole=[op["dim"]])
    return Rule(dict.fromkeys(op.names, labels), [labels], linear=[op.names])


@rule(*aten("slice_backward"))
def _slice_backward(op: Op) -> Rule:
    labels = op.labels(whole=[op["dim"]])
    return Rule({"grad_output": labels}, [labels], linear=[op.names], sized="input_sizes")


@rule(*aten("select.int unbind.int"))
def _select(op: Op) -> Rule:
    labels = op.labels("self", whole=[op["dim"]])
    return Rule({"self": labels}, [_without(labels, op["dim"])] * (len(op.types) - 1))


@rule(*aten("select_scatter select_backward stack"))
def _unselect(op: Op) -> Rule:
    labels = op.labels(whole=[op["dim"]])
    inputs = dict.fromkeys(op.names, _without(labels, op["dim"])) | {"self": labels}
    return Rule(
        inputs, [labels], linear=[op.names], sized="input_sizes" if op["input_sizes"] else None
    )


@rule(*aten("cat"))
def _cat(op: Op) -> Rule:
    joined = {op["dim"] % len(op.shape()): (0, len(op.names))}
    return Rule({"tensors": op.labels()}, [op.labels()], linear=[["tensors"]], joined=joined)


@rule(*aten("split_with_sizes"))
def _split(op: Op) -> Rule:
    """Equal parts can be cut along the dim that is split: this is what cuts a fused QKV."""
    dim, count = op["dim"] % len(op.shape("self")), len(op["split_sizes"])

    def local(call: Local) -> tuple[Any, dict[str, Any]]:
        return call.call(split_sizes=[call.shape(index)[dim] for index in range(count)])

    labels = op.labels("self")
    return Rule({"self": labels}, [labels] * count, joined={dim: ("self", count)}, local=local)


@rule(*aten("constant_pad_nd"))
def _pad(op: Op) -> Rule:
    labels = op.labels(whole=[-1 - index // 2 for index, width in enumerate(op["pad"]) if width])
    return Rule({"self": labels}, [labels])


@rule(*aten("index_select"))
def _index_select(op: Op) -> Rule | None:
    if not op.shape() or not op.shape("index"):
        return None
    dim = op["dim"] % len(op.shape())
    return Rule({"self": op.labels(whole=[dim]), "index": [dim]}, [op.labels()])


@rule(*aten("index_add"))
def _index_add(op: Op) -> Rule | None:
    if not op.shape() or not op.shape("index"):
        return None
    dim = op["dim"] % len(op.shape())
    inputs = {"self": (labels := op.labels(whole=[dim])), "index": [dim], "source": op.labels()}
    return Rule(inputs, [labels], summed=[dim], addends=["self"], linear=[["self", "source"]])


def _indexing(op: Op) -> tuple[Labels, Labels, Labels] | None:
    """The labels of the tensor, of its indices, and of what they pick.

    Where the indexed dims are neighbours, the indices' dims take their place.
    """
    indexed = [dim for dim, each in enumerate(op["indices"]) if each is not None]
    indices = [type_of(op["indices"][dim]) for dim in indexed]
    if indexed[-1] - indexed[0] >= len(indexed) or any(x.dtype is torch.bool for x in indices):
        return None
    labels, own = op.labels("self", whole=indexed), "abcdefgh"[: max(len(x.shape) for x in indices)]
    return labels, own, [*labels[: indexed[0]], *own, *labels[indexed[-1] + 1 :]]


@rule(*aten("index.Tensor"))
def _index(op: Op) -> Rule | None:
    if (labels := _indexing(op)) is None:
        return None
    tensor, indices, picked = labels
    return Rule({"self": tensor, "indices": indices}, [picked], broadcasts=True)


@rule(*aten("index_put"))
def _index_put(op: Op) -> Rule | None:
    """Only additions can be shared out by their indices: of two writes, the last must win."""
    if (labels := _indexing(op)) is None:
        return None
    tensor, indices, picked = labels
    if not op["accumulate"]:
        picked = [each if each in tensor else None for each in picked]
        return Rule({"self": tensor, "values": picked}, [tensor], broadcasts=True)
    inputs = {"self": tensor, "indices": indices, "values": picked}
    linear = [["self", "values"]]
    return Rule(inputs, [tensor], indices, ["self"], linear, broadcasts=True)
