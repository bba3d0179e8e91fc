"""Only matmuls, convolutions and attention do enough arithmetic for it to count."""

import math

import torch

from oarlock.graph.kernels import linear_loss
from oarlock.spmd.rules.rule import Op, aten

_MATMULS = aten("mm bmm addmm baddbmm")
CONVOLUTIONS = aten("convolution convolution_backward")


def flops(op: Op) -> float:
    """Count the floating-point operations of a matmul, a convolution or attention."""
    if op.target in _MATMULS:
        return 2 * op.type().numel * op.shape(op.names[-1])[-2]
    if op.target is linear_loss.linear_cross_entropy:
        matmuls = 1 + sum(x in op["wanted"] for x in (linear_loss.OF_HIDDEN, linear_loss.OF_WEIGHT))
        return 2 * matmuls * op.type("target").numel * op.type("weight").numel
    if op.target in CONVOLUTIONS:
        output = "grad_output" if "grad_output" in op.names else 0
        positions = op.type("input" if op["transposed"] else output)
        passes = sum(op["output_mask"][:2]) if output else 1
        return 2 * passes * positions.numel * math.prod(op.shape("weight")[1:])
    if "query" in op.names and "key" in op.names:
        pairs = op.type("query").numel * op.shape("key")[-2] / (2 if op["is_causal"] else 1)
        return pairs * (10 if "out" in op.names else 4)
    return 0


def multiplied_dtype(op: Op) -> torch.dtype:
    """Return the dtype in which an operator that has `flops` does them."""
    named = (each for each in ("query", "hidden") if each in op.names)
    return op.type(next(named, op.names[-1])).dtype
