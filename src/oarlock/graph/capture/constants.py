"""During a capture, this module computes the values that follow from shapes and literals alone."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.base.errors import CaptureError
from oarlock.graph import _torch
from oarlock.graph.codegen import call
from oarlock.graph.program import is_item, is_random, meta_of, nodes_in, type_of
from oarlock.graph.sizes import Sizes, evaluated, is_symbolic

aten = torch.ops.aten

_MOST_REMEMBERED_SIZES = 4096


class Evaluation:
    """An evaluation computes each node once, at the given sizes or else at the captured ones."""

    def __init__(self, literals: Mapping[str, Tensor], sizes: Sizes | None) -> None:
        self._literals, self._sizes = literals, sizes
        self._values: dict[fx.Node, Any] = {}

    def sized(self, value: Any) -> Any:
        """Return an argument or a type with plain numbers."""
        return evaluated(value, self._sizes)

    def value(self, node: fx.Node) -> Any:
        """Return a node's value, or raise if that depends on data or on chance."""
        if node not in self._values:
            missing = _ancestors([node], self._values)
            if any(self._is_unknown(each) for each in missing):
                raise CaptureError("It reads a tensor's value, as `if`, item() and float() do")
            for each in missing:
                self._values[each] = self._computed(each)
        return self._values[node]

    def call(self, target: Any, arguments: Mapping[str, Any], value: Callable[..., Any]) -> Any:
        sized = {name: self.sized(each) for name, each in arguments.items()}
        return call(target, fx.map_arg(sized, value))

    def _is_unknown(self, node: fx.Node) -> bool:
        is_data = node.op == "placeholder" and meta_of(node).key not in self._literals
        return is_data or is_random(node)

    def _computed(self, node: Any) -> Any:
        if node.op == "placeholder":
            return self._literals[meta_of(node).key]
        if _is_impossible_chance(node):
            return torch.tensor(False)
        if is_item(node):
            return self.value(node.args[0])[node.args[1]]
        return self.call(node.target, node.kwargs, self.value)


Question = Callable[[Evaluation, Any], Any]


class Constants:
    def __init__(self, literals: Mapping[str, Tensor]) -> None:
        """`literals` maps the keys of inputs to their values, and may grow."""
        self._literals = literals
        #: The capture has relied on these answers, which may differ at other sizes.
        self._answers: list[tuple[Question, Any, Any]] = []

    def ask(self, question: Question, subject: Any) -> Any:
        """Return `question(evaluation, subject)`, where the subject is a node or holds some."""
        with _torch.with_real_tensors():
            return question(Evaluation(self._literals, None), subject)

    def rely_on(self, question: Question, subject: Any, answer: Any) -> None:
        """The program is then right only at the sizes at which the answer is the same."""
        nodes = _ancestors(nodes_in(subject))
        if any(is_symbolic([*node.kwargs.values()]) for node in nodes):
            # The nodes are copied, because the program will drop them if nothing else reads them.
            graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

            def copy_of(node: fx.Node) -> fx.Node:
                if node not in copies:
                    copies[node] = graph.node_copy(node, copy_of)
                return copies[node]

            for node in nodes:
                copy_of(node)
            self._answers.append((question, fx.map_arg(subject, copy_of), answer))

    def assumptions(self) -> Callable[[Sizes], bool]:
        """Return a function that tells whether every answer is the same at other sizes."""
        answers, literals = self._answers, self._literals

        @functools.lru_cache(_MOST_REMEMBERED_SIZES)
        def holds_at(sizes: tuple[tuple[str, int], ...]) -> bool:
            evaluation = Evaluation(literals, dict(sizes))
            try:
                return all(question(evaluation, x) == answer for question, x, answer in answers)
            except (RuntimeError, IndexError):  # The step will raise that by itself.
                return False

        return lambda sizes: not answers or holds_at(tuple(sizes.items()))


def _ancestors(nodes: list[fx.Node], known: Container[fx.Node] = ()) -> list[fx.Node]:
    """Return these nodes and those that they depend on, in order, stopping at the known ones."""
    found, frontier = set[fx.Node](), list(nodes)
    while frontier:
        if (node := frontier.pop()) not in found and node not in known:
            found.add(node)
            frontier += [] if _is_impossible_chance(node) else node.all_input_nodes
    return sorted(found)


def _is_impossible_chance(node: Any) -> bool:
    """Recognise `rand() < 0`, which LayerDrop asks even when it is off."""
    if node.target is not aten.lt.Scalar or type_of(node).shape:
        return False
    return node.kwargs["self"].target is aten.rand.default and bool(node.kwargs["other"] <= 0)
