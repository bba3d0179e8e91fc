"""This pass gives attention its grouped keys and values as they are, where a model repeats them.

The kernels then read each head once, and add up its gradient themselves.
"""

from typing import Any

import torch
from torch import fx

from oarlock.graph.capture.builder import Builder
from oarlock.graph.kernels import attention
from oarlock.graph.program import (
    Program,
    TensorType,
    meta_of,
    origin_of,
    result_types,
    type_of,
    update_meta,
)

aten = torch.ops.aten

_FORWARD = (attention.ON_CPU, attention.FLASH)
_BACKWARD = (attention.ON_CPU_BACKWARD, attention.FLASH_BACKWARD)
_GROUPED = ("key", "value")


def share_grouped_keys(program: Program) -> None:
    builder = Builder(program)
    for node in [each for each in program.calls() if each.target in (*_FORWARD, *_BACKWARD)]:
        sources: Any = {name: _before_repeating(node.kwargs[name]) for name in _GROUPED}
        if not all(sources.values()) or len({type_of(x).shape[1] for x in sources.values()}) > 1:
            continue
        items = (x for x in node.users if node.target in _BACKWARD and origin_of(x)[1])
        sums: Any = {each: _sum_over_repeats(each, type_of(sources["key"])) for each in items}
        if not all(sums.values()):
            continue
        for name, source in sources.items():
            repeated: Any = node.kwargs[name]
            batch, groups, _, *rest = type_of(source).shape
            type = TensorType((batch, groups, *rest), type_of(repeated).dtype)
            node.update_kwarg(name, _converted(builder, source, type, repeated))
        if node.target in _BACKWARD:
            operands: Any = (node.kwargs[name] for name in ("query", *_GROUPED))
            update_meta(node, type=[*map(type_of, operands)])
        for item, total in sums.items():
            update_meta(item, type=result_types(node)[origin_of(item)[1]])
            program.replace(total, _converted(builder, item, type_of(total), total))
    program.remove_unused()


def _before_repeating(node: Any) -> fx.Node | None:
    """Return the `[batch, groups, 1, steps, width]` of which this repeats each head."""
    shape = type_of(node).shape
    for target in (aten._to_copy.default, aten.reshape.default, aten.clone.default):
        node = node.kwargs["self"] if node.target is target else node
    if node.target is not aten.expand.default or len(type_of(node).shape) != 5:
        return None
    (batch, groups, repeats, *rest), source = type_of(node).shape, node.kwargs["self"]
    is_repeated = type_of(source).shape == (batch, groups, 1, *rest)
    return source if is_repeated and shape == (batch, groups * repeats, *rest) else None


def _sum_over_repeats(gradient: Any, source: TensorType) -> fx.Node | None:
    """Return the sum by which autograd differentiates the repeating, if nothing else reads this."""
    node = gradient
    for target in (aten._to_copy.default, aten.reshape.default, aten.sum.dim_IntList):
        if [each.target for each in node.users] == [target]:
            (node,) = node.users
    if node.target is not aten.sum.dim_IntList or node.kwargs["dim"] != [2]:
        return None
    shape = (*source.shape[:3], *type_of(gradient).shape[2:])
    return node if type_of(node).shape == shape else None


def _converted(builder: Builder, value: fx.Node, type: TensorType, replaced: fx.Node) -> fx.Node:
    """Reshape and cast a value, in the place of another."""
    builder.context = meta_of(replaced).position()
    with builder.program.graph.inserting_before(replaced):
        return builder.converted(value, type)
