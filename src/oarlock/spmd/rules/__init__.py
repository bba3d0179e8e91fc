"""The sharding rules: how each kind of operator can be cut."""

import torch

from oarlock.spmd.rules import elementwise, layers, shapes
from oarlock.spmd.rules.rule import RULES, Op, Rule

__all__ = ["elementwise", "layers", "rule_of", "shapes"]


def rule_of(op: Op) -> Rule | None:
    """None for an operator without one, which runs replicated."""
    is_pointwise = torch.Tag.pointwise in getattr(op.target, "tags", ())
    describe = RULES.get(op.target, elementwise.pointwise if is_pointwise else None)
    return describe(op) if describe else None
