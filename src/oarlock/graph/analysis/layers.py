"""Forward is viewed as a sequence of layers, between any two of which a pipeline can split it."""

import bisect
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import fx

from oarlock.graph.program import InputRole, Program, meta_of


def enclosing(path: str, layers: Collection[str]) -> str | None:
    """
    >>> enclosing("h.1.mlp", {"h.0", "h.1"}), enclosing("head", {"h.0", "h.1"})
    ('h.1', None)
    """
    while path and path not in layers:
        path = path.rpartition(".")[0]
    return path or None


def forward_calls(program: Program) -> Iterator[fx.Node]:
    return (node for node in program.calls() if not meta_of(node).backward)


def parameters_read(node: fx.Node) -> list[str]:
    sources = (each for each in node.all_input_nodes if each.op == "placeholder")
    return [meta_of(each).key for each in sources if meta_of(each).role is InputRole.PARAMETER]


@dataclass(frozen=True)
class Layers:
    """Each layer reads a weight that no earlier one does, and extends until the next begins."""

    names: list[str]
    first_spans: list[int]

    @staticmethod
    def of(program: Program, kept_together: Collection[str]) -> "Layers":
        """A layer is one of those modules, or outside them any module that reads a parameter."""
        together, read, names, spans = set(kept_together), set[str](), [], list[int]()
        for path, run in itertools.groupby(
            forward_calls(program),
            lambda x: enclosing(meta_of(x).layer or "", together) or meta_of(x).layer,
        ):
            nodes = list(run)
            new = {key for node in nodes for key in parameters_read(node)} - read
            if path and new:
                names.append(path)
                spans.append(meta_of(nodes[0]).span if spans else 0)
            read |= new
        return Layers(names or ["the model"], spans or [0])

    def index_of(self, node: fx.Node) -> int:
        return bisect.bisect(self.first_spans, meta_of(node).span) - 1
