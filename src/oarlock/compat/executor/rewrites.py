"""These rewrites compute common patterns of fluid's programs faster, with the same results."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.compat.graph.metadata import set_static_meta, static_meta, update_static_meta
from oarlock.compat.layers import kernels, tables
from oarlock.compat.layers.training.backward import backward
from oarlock.graph.kernels import onednn
from oarlock.graph.program import NodeMeta, Program, nodes_in, set_meta, type_of
from oarlock.sparse import bags

_FC = inspect.unwrap(kernels.fc)
_LOOKUPS = (inspect.unwrap(kernels.lookup_table), tables.sparse_lookup)
#: These arguments of a lookup have an item for each id.
_BY_ID = ("ids", "events")
#: These operators only rearrange a feed, so they may run at any time.
_ARRANGING = ("squeeze", "unsqueeze", "reshape", "view", "cast", "events_by_id")


def rewritten(program: Program) -> Program:
    _pool_before_relu(program)
    _join_lookups(program)
    if onednn.is_onednn_faster():
        _multiply_with_onednn(program)
    program.reread_outputs()
    return program


def lookups_of_feeds(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Return the lookups of fed ids that come before any gradient, and so before any update."""
    forward = itertools.takewhile(lambda each: each.target is not backward, nodes)
    return [x for x in forward if x.target in _LOOKUPS and all(map(_is_fed, _operands(x)))]


def lookups(lookup: Callable[..., Tensor], ids: Sequence[Tensor], **rest: Any) -> list[Tensor]:
    if rest.get("events"):
        rest["events"] = torch.cat(rest["events"])
    flat = torch.cat([each if each.dim() == 1 else each.reshape(-1) for each in ids])
    return bags.shaped(lookup(ids=flat, **rest), [each.shape for each in ids])


def fc(input: Tensor, weight: Tensor, bias: Tensor | None, num_flatten_dims: int = -1) -> Tensor:
    is_plain = input.dim() == 2 and num_flatten_dims and not torch.is_autocast_enabled("cpu")
    if is_plain and onednn.suits(input, weight):
        return onednn.Affine.apply(input, weight, bias)  # type: ignore[no-any-return]
    return _FC(input, weight, bias, num_flatten_dims)  # type: ignore[no-any-return]


def _multiply_with_onednn(program: Program) -> None:
    for node in program.calls():
        if node.target is _FC:
            node.target = fc


def _pool_before_relu(program: Program) -> None:
    """Swap a ReLU with the max pool after it. They commute, and the pool leaves fewer elements."""
    for pool in [each for each in program.calls() if each.kwargs.get("pool_type") == "max"]:
        relu: Any = pool.kwargs["input"]
        is_pair = (static_meta(relu).op, static_meta(pool).op) == ("relu", "pool2d")
        if is_pair and len(relu.users) == 1 and "x" in relu.kwargs:
            pool.update_kwarg("input", relu.kwargs["x"])
            pool.replace_all_uses_with(relu)
            pool.append(relu)
            relu.update_kwarg("x", pool)


def _join_lookups(program: Program) -> None:
    """Join the lookups of slots that share a table, so that they make one lookup and one
    gradient.
    """
    groups = defaultdict(list)
    for node in lookups_of_feeds(program.graph.nodes):
        shared = tuple((k, x is None if k in _BY_ID else x) for k, x in node.kwargs.items())
        groups[node.target, shared].append(node)
    for group in (each for each in groups.values() if each[1:]):
        first: Any = group[0]
        for operand in (x for each in group for x in _operands(each)):
            _hoist(operand, first)
        listed = {k: [each.kwargs[k] for each in group] for k in _BY_ID if first.kwargs.get(k)}
        with program.graph.inserting_before(first):
            joint = program.graph.call_function(lookups, (first.target,), first.kwargs | listed)
            set_meta(joint, NodeMeta([*map(type_of, group)]))
            set_static_meta(joint, static_meta(first))
            items = [program.item(joint, index) for index in range(len(group))]
        for node, item in zip(group, items, strict=True):
            update_static_meta(item, name=static_meta(node).name)
            node.replace_all_uses_with(item)
            program.graph.erase_node(node)


def _operands(lookup: fx.Node) -> list[fx.Node]:
    return nodes_in([lookup.kwargs.get(each) for each in _BY_ID])


def _is_fed(node: fx.Node) -> bool:
    is_arranged = static_meta(node).op in _ARRANGING and all(map(_is_fed, node.all_input_nodes))
    return node.op == "placeholder" or is_arranged


def _hoist(node: fx.Node, before: fx.Node) -> None:
    if node > before:
        for each in node.all_input_nodes:
            _hoist(each, before)
        before.prepend(node)
