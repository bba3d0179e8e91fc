"""A recorded program is put into an order that is the same in every process.

Models make their masks and rotary tables in loops such as `for kind in set(layer_types)`, and each
process hashes strings in its own way. So between two operators that depend on weights, those that
do not are sorted by where their results are first needed.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor, fx

from oarlock.graph.program import InputRole, Outputs, Program, is_random, meta_of, nodes_in, type_of
from oarlock.graph.rewriter import GraphRewriter


def constant_key(index: int) -> str:
    return f"constant {index}"


def in_canonical_order(
    program: Program, constants: Mapping[str, Tensor]
) -> tuple[Program, dict[str, Tensor]]:
    """Return a copy whose nodes and constants are named in that order, and its constants."""
    rewriter, renamed = GraphRewriter(program), dict[str, Tensor]()

    def copy_inputs(nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if node.op == "placeholder" and (node, 0) not in rewriter.copies:
                if (key := meta_of(node).key) in constants:
                    renamed[key := constant_key(len(renamed))] = constants[meta_of(node).key]
                rewriter.copy_input(node, key=key)

    copy_inputs(node for key, node in program.inputs.items() if key not in constants)
    for node, span in _ordered_calls(program):
        copy_inputs(node.all_input_nodes)
        rewriter.copy_call(node, meta_of(node)._replace(span=span))
    results, gradients, updates = program.outputs
    changed = [(program.inputs[key], node) for key, node in updates.items()]
    copy_inputs(nodes_in((results, gradients, changed)))
    copy_inputs(sorted(program.inputs.values(), key=lambda each: repr(type_of(each))))
    updates = {meta_of(rewriter.copy_of(input)).key: node for input, node in changed}
    return rewriter.finish(Outputs(results, gradients, updates)), renamed


def _ordered_calls(program: Program) -> Iterator[tuple[fx.Node, int]]:
    """Yield each call with its span. One that may have moved gets that of the next that has not."""
    movable, calls = _movable(program), [*program.calls()]
    needed = [x for node in calls if node not in movable for x in node.all_input_nodes]
    rank = _post_order([*needed, *nodes_in(tuple(program.outputs))], movable)
    end = 0
    for is_movable, group in itertools.groupby(calls, movable.__contains__):
        end += len(run := [*group])
        if is_movable:
            span = max(meta_of(each).span for each in (*run, *calls[end : end + 1]))
            yield from ((node, span) for node in sorted(run, key=rank.__getitem__))
        else:
            yield from ((node, meta_of(node).span) for node in run)


def _movable(program: Program) -> set[fx.Node]:
    found = {
        node for node in program.inputs.values() if meta_of(node).role is not InputRole.PARAMETER
    }
    for node in program.graph.nodes:
        is_fixed = meta_of(node).backward or is_random(node) or meta_of(node).annotation
        if node.op == "call_function" and not is_fixed and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _post_order(roots: Iterable[fx.Node], among: Collection[fx.Node]) -> dict[fx.Node, int]:
    rank: dict[fx.Node, int] = {}
    stack = [(each, False) for each in roots][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            rank[node] = len(rank)
        elif node in among and node not in rank:
            stack += [(node, True), *((each, False) for each in node.all_input_nodes[::-1])]
    return rank
