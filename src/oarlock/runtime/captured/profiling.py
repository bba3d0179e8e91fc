"""While a profiler runs, a program is run by a second function, which has ranges for modules."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from oarlock.base._torch import is_profiling
from oarlock.base.profiling import NestedRanges, module_ranges
from oarlock.graph.codegen import to_function
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import Program, meta_of


def profilable_function(local: Program, may_fail: Callable[[fx.Node], bool]) -> Callable[..., Any]:
    """Return the function of a rank's program. That with the ranges is generated on first use."""
    plain, ranges = to_function(local, may_fail=may_fail), NestedRanges()

    @functools.cache
    def with_ranges() -> Callable[..., Any]:
        moves = {node: functools.partial(ranges.move_to, to) for node, to in _changes(local)}
        return to_function(local, may_fail=may_fail, before=moves)

    def run(*arguments: Any) -> Any:
        if not is_profiling():
            return plain(*arguments)
        try:
            return with_ranges()(*arguments)
        finally:
            ranges.move_to(())

    return run


def _changes(local: Program) -> Iterator[tuple[fx.Node, tuple[str, ...]]]:
    """Yield each node that runs in other ranges than the one before, with its ranges."""
    # A node of backward knows only its span, all of whose forward may run in another's kernel.
    whole = {origin.graph for node in local.calls() if (origin := meta_of(node).origin)}
    metas = (meta_of(node) for graph in whole for node in graph.nodes)
    layers = {x.span: x.layer for x in metas if x.layer is not None and not x.backward}
    current: tuple[str, ...] = ()
    #: These belong to no module, as a collective does. They go into what both neighbours share.
    between: list[fx.Node] = []
    for node in (each for each in local.graph.nodes if each.op != "placeholder"):
        meta = meta_of(node)
        if node.op == "output" or node.target is pipeline_ops.pause:
            names: tuple[str, ...] = ()
        elif meta.origin is None:
            between.append(node)
            continue
        else:
            phase = "backward" if meta.backward else "forward"
            layer = layers.get(meta.span) if meta.backward else meta.layer
            names = phase, *module_ranges(phase, layer or "")
        if names != current:
            if between:
                yield between[0], tuple(each for each in current if each in names)
            yield node, names
        current, between = names, []
