"""A `GraphRewriter` writes a new program, node by node, from an existing one.

The partitioner, micro-batching, stage splitting and capture's final ordering are all rewriters.
They differ in the order in which they visit the nodes, and in what they put between them.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from oarlock.graph.program import (
    NodeMeta,
    Outputs,
    Program,
    TensorType,
    Value,
    ValueType,
    is_item,
    meta_of,
    origin_of,
    role_of,
    type_of,
)


class GraphRewriter:
    """A rewriter holds the program that is being written, and what each old value has become."""

    def __init__(self, source: Program) -> None:
        self.source, self.program = source, Program()
        self.program.device_type = source.device_type
        #: This maps each value of `source` that has been copied to its node in `program`.
        self.copies: dict[Value, fx.Node] = {}

    def copy_of(self, node: fx.Node) -> fx.Node:
        """Return the new node for a node of the source that has been copied already."""
        return self.copies[origin_of(node)]

    def copy_input(
        self, node: fx.Node, type: TensorType | None = None, key: str | None = None
    ) -> fx.Node:
        """Append an input like `node`, with another type or key if one is given."""
        copy = self.program.add_input(
            key or meta_of(node).key, role_of(node), type or type_of(node)
        )
        self.copies[node, 0] = copy
        return copy

    def copy_call(self, node: fx.Node, meta: NodeMeta) -> fx.Node:
        """Append the same call on the copies of its operands."""
        arguments: Any = fx.map_arg(node.kwargs, self.copy_of)
        return self.replace_call(node, node.target, dict(arguments), meta.type, meta)

    def replace_call(
        self,
        node: fx.Node,
        target: Any,
        arguments: dict[str, Any],
        type: ValueType,
        meta: NodeMeta,
        results: Iterable[int] | None = None,
    ) -> fx.Node:
        """Append a call that takes the place of `node`, and record its results as that node's.

        If it has several results, those in `results` get a node. The default is those that have
        one in the source.
        """
        call = self.program.add(target, arguments, type, meta)
        if not isinstance(type, list):
            self.copies[node, 0] = call
            return call
        if results is None:
            results = sorted({origin_of(each)[1] for each in node.users if is_item(each)})
        for index in results:
            self.copies[node, index] = self.program.item(call, index)
        return call

    def finish(
        self, outputs: Outputs, convert: Callable[[fx.Node], fx.Node] | None = None
    ) -> Program:
        """End the program with the copies of these outputs, or what `convert` makes of them."""
        self.program.finish(outputs.mapped(convert or self.copy_of))
        return self.program
