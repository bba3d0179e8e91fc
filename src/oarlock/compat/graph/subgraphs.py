"""This module extracts the operators that a run needs from a block, and makes them a function."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from oarlock.base._torch import is_profiling
from oarlock.base.errors import OarlockError, OperatorError, UsageError
from oarlock.compat.graph.block import Block, Operator
from oarlock.compat.graph.metadata import static_meta, update_static_meta
from oarlock.graph.codegen import to_function
from oarlock.graph.program import InputRole, Outputs, Program, meta_of, type_of

#: It takes the inputs by key, and returns the results and the new values by name.
Function = Callable[[Mapping[str, Any]], tuple[list[Any], dict[str, Any]]]
PROFILE_PREFIX = "op: "


def effects_in(block: Block) -> list[fx.Node]:
    return [node for node in block.body.graph.nodes if static_meta(node).effect]


def needed_for(roots: Iterable[fx.Node], nodes: Iterable[fx.Node]) -> list[fx.Node]:
    needed, nodes = set(roots), list(nodes)
    for node in reversed(nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    return [node for node in nodes if node in needed]


def with_assumptions(
    roots: Iterable[fx.Node], nodes: Iterable[fx.Node], fed: Container[str]
) -> list[fx.Node]:
    """Return the nodes that `roots` need, and the size checks that a feed of `fed` allows.

    A check that needs another variable is dropped only if its answer cannot matter to this run.
    """
    needed = set(needed_for(roots, nodes := list(nodes)))
    absent = [
        x
        for x in nodes
        if meta_of(x).role is InputRole.BATCH and x not in needed and meta_of(x).key not in fed
    ]
    unfed, checks = reached_from(absent, nodes), [x for x in nodes if static_meta(x).is_assumption]
    last = max((x for x in needed if static_meta(x).op), default=None)
    for check in checks:
        # A variable that is absent may be taken to be as long as one that is there.
        are_equal = check.kwargs["relation"] == "==" and isinstance(check.kwargs["right"], fx.Node)
        if check in unfed and not are_equal and last is not None and check < last:
            name = next(meta_of(x).key for x in needed_for([check], nodes) if x in absent)
            raise UsageError(
                f"At {static_meta(check).site}, Python compared a free size that comes from "
                f"{name}, and operators that this run needs were built after it. Feed {name} too, "
                "so that the answer can be checked, or compare after building them."
            )
    return needed_for([*needed, *(x for x in checks if x not in unfed)], nodes)


def reached_from(sources: Iterable[fx.Node], nodes: Iterable[fx.Node]) -> set[fx.Node]:
    reached = set(sources)
    reached.update(node for node in nodes if not reached.isdisjoint(node.all_input_nodes))
    return reached


def key_of(node: fx.Node) -> str:
    """Return the key under which a subgraph takes a value that it does not compute."""
    return meta_of(node).key if node.op == "placeholder" else f"@carried {node.name}"


def subgraph(
    nodes: Iterable[fx.Node], results: Sequence[fx.Node], updates: Mapping[str, fx.Node]
) -> Program:
    program, copies = Program(), dict[fx.Node, fx.Node]()

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            role = meta_of(node).role or InputRole.RUNTIME
            copies[node] = program.add_input(key_of(node), role, type_of(node))
            update_static_meta(copies[node], name=static_meta(node).name or node.name)
        return copies[node]

    for node in (each for each in nodes if each.op != "placeholder"):
        copies[node] = program.graph.node_copy(node, copy_of)
    program.finish(
        Outputs([*map(copy_of, results)], {}, {k: copy_of(x) for k, x in updates.items()})
    )
    return program


def function_of(
    program: Program, instead: Mapping[Any, Callable[..., Any]] | None = None
) -> Function:
    """Return the program as a function, whose errors name the operator at fault and the user's
    line.
    """
    nodes, instead = list(program.graph.nodes), instead or {}
    plain = to_function(program, instead)

    @functools.cache
    def profiled() -> Callable[..., Any]:
        twin = program.copy()
        for node in (each for each in twin.calls() if static_meta(each).op):
            target: Any = instead.get(node.target, node.target)
            node.target = torch.profiler.record_function(PROFILE_PREFIX + static_meta(node).op)(
                target
            )
        return to_function(twin, instead)

    def run(inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        try:
            results, _, updates = (profiled() if is_profiling() else plain)(inputs)
        except Exception as error:
            line = error.__traceback__.tb_next.tb_lineno  # type: ignore[union-attr]
            node = nodes[line - 2]  # the function has a line for each
            if hasattr(error, "operator") or not static_meta(node).op:
                raise
            raise _located(error, node) from error
        return results, updates

    return run


def run_block(block: Block, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Run a branch or a loop's body.

    It does not change once it is built, so it is prepared once.
    """
    if block.function is None:
        results = [*map(block.read, block.results)]
        updates = {x: block.values[x] for x in block.written()}
        roots = [*results, *updates.values(), *effects_in(block)]
        nodes = with_assumptions(roots, block.body.graph.nodes, fed=block.body.inputs)
        block.function = function_of(subgraph(nodes, results, updates))
    return block.function(inputs)  # type: ignore[no-any-return]


def _located(error: Exception, node: fx.Node) -> Exception:
    operator, meta = Operator(node), static_meta(node)
    scope = f" in {meta.layer}" if meta.layer else ""
    kind: Any = type(error) if isinstance(error, OarlockError) else OperatorError
    located = kind(
        f"The operator {operator.type}{scope}, made at {meta.site} "
        f"from {', '.join(operator.input_arg_names) or 'nothing'}, has failed: {error}"
    )
    located.operator = operator
    return located  # type: ignore[no-any-return]
