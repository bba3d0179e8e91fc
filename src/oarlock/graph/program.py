"""`Program`: a `torch.fx` graph of calls without side effects, in which every value has a type.

Arguments are all given by name. A node's `meta` has its `type` and, where they apply:

- `backward`: it belongs to the backward pass.
- `layer`: the path of the module that was running.
- `span`: the number of its stretch of forward, between a module's entry or exit and the next. A
  node of the backward pass has that of the node that it differentiates.
- `draw`: it is random. Nodes with one draw give the same values.
- `pin`: the layout that the user has asked for.
- `message`: what it sends or receives.
- `when`: with micro-batches, that only the first or the last runs it.
- `role` and `key`, on an input: what it is, and which.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, fx

from oarlock.base.dtypes import dtype_name
from oarlock.graph._torch import FakeTensor, OpOverload, lowered, signature_of
from oarlock.graph.sizes import evaluated, is_symbolic


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "TensorType":
        shape = tuple(tensor.shape)
        return TensorType(lowered(shape) if type(tensor) is FakeTensor else shape, tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


class InputRole(StrEnum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    #: Any other tensor that the model or the loss reads.
    CONSTANT = "constant"
    BATCH = "batch"
    #: What the executor provides: the loss's weight, the seed, and the groups.
    RUNTIME = "runtime"


class RunsOn(StrEnum):
    #: Its value then serves all micro-batches.
    FIRST = "first"
    EVERY = "every"
    #: It reads what the micro-batches have added up.
    LAST = "last"


class Message(NamedTuple):
    #: The name of a collective, "send" or "recv".
    kind: str
    #: The global ranks that take part, a root or a sender first. Planning does not know them.
    ranks: tuple[int, ...]
    #: Of the whole tensor, as it is before a scatter or after a gather.
    nbytes: int
    #: How often a step sends it.
    times: int = 1


class Outputs(NamedTuple):
    results: list[Any]
    #: By the key of an input: its gradient, and its new value if the step changes it.
    gradients: dict[str, Any]
    updates: dict[str, Any]


class Program:
    """A step as a list of operators. Print it to read it."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.inputs: dict[str, fx.Node] = {}
        self.outputs = Outputs([], {}, {})
        #: What it needs to run: the kind of device and, once it has been planned, the bytes.
        self.device_type, self.peak_bytes = "cpu", 0
        self._fingerprint = -1, ""

    def add_input(self, key: str, role: InputRole, type: TensorType | None) -> fx.Node:
        """Appends a placeholder for the input called `key`."""
        node = self.inputs[key] = self.graph.create_node("placeholder", key, name=_identifier(key))
        node.meta.update(type=type, role=role, key=key)
        return node

    def add(self, target: Any, arguments: dict[str, Any], type: Any, **meta: Any) -> fx.Node:
        """Appends a call of `target`, whose result has that type."""
        name = "_" if target is operator.getitem else name_of(target).split(".")[0].strip("_")
        node = self.graph.create_node("call_function", target, (), arguments, name)
        node.meta.update(meta, type=type)
        return node

    def item(self, node: fx.Node, index: int) -> fx.Node:
        """One of the results of a node that has several."""
        item = self.graph.create_node(
            "call_function", operator.getitem, (node, index), name=node.name
        )
        item.meta.update(type=node.meta["type"][index], backward=node.meta.get("backward"))
        return item

    def finish(self, outputs: Outputs) -> None:
        """Ends the graph with its results, gradients and updates."""
        self.outputs = outputs
        self.graph.output((outputs.results, outputs.gradients, outputs.updates))

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Wherever it is read or returned."""
        old.replace_all_uses_with(new)
        self.reread_outputs()

    def reread_outputs(self) -> None:
        """Brings `outputs` up to date after nodes of the graph have been replaced."""
        (output,) = self.graph.find_nodes(op="output")
        results, gradients, updates = output.args[0]
        self.outputs = Outputs(list(results), dict(gradients), dict(updates))

    def remove_unused(self) -> None:
        """Erases each call whose result nothing reads."""
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users:
                self.graph.erase_node(node)

    def calls(self) -> Iterator[fx.Node]:
        """The operators' nodes, in order, without those that only pick from a tuple."""
        return (n for n in self.graph.nodes if n.op == "call_function" and not is_item(n))

    def copy(self) -> "Program":
        """Its nodes have the same names."""
        twin, copies = Program(), dict[fx.Node, fx.Node]()
        twin.graph.graph_copy(self.graph, copies)
        twin.inputs = {key: copies[node] for key, node in self.inputs.items()}
        results, *tables = self.outputs
        copied = ({key: copies[node] for key, node in table.items()} for table in tables)
        twin.finish(Outputs([copies[node] for node in results], *copied))
        twin.device_type = self.device_type
        return twin

    def with_fixed_sizes(self) -> "Program":
        """Itself or, if its sizes are symbolic, a copy at those of its capture."""
        if not any(is_symbolic(node.meta["type"]) for node in self.inputs.values()):
            return self
        twin = self.copy()
        for node in twin.graph.nodes:
            if node.op != "output":
                node.meta["type"] = evaluated(node.meta["type"])
                node.kwargs = {name: evaluated(each) for name, each in node.kwargs.items()}
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Ranks send their programs to the one that maps them."""
        from oarlock.graph import pickling  # late: it makes Programs

        return pickling.rebuilt, (pickling.flattened(self),)

    def fingerprint(self) -> str:
        """Equal for the same computation, on whichever rank or day it was captured.

        It is worked out again only if the number of nodes has changed.
        """
        if self._fingerprint[0] != len(self.graph.nodes):
            pins = [(n.name, str(n.meta["pin"])) for n in self.graph.nodes if "pin" in n.meta]
            digest = xxhash.xxh3_128_hexdigest(f"{self}{pins}".encode())
            self._fingerprint = len(self.graph.nodes), digest
        return self._fingerprint[1]

    def __str__(self) -> str:
        lines = [
            f"{node.meta['role']} {node.name}" + f": {node.meta['type']}" * bool(node.meta["type"])
            for node in self.inputs.values()
        ]
        heading = None
        for node in self.calls():
            now = "backward" if node.meta.get("backward") else node.meta.get("layer")
            if now is not None and now != heading:
                lines.append(f"\n# {now or 'forward'}")
                heading = now
            lines.append(_line(node))
        results, gradients, updates = self.outputs
        lines += ["", f"return {', '.join(map(str, results))}"]
        lines += [f"gradient of {key}: {node}" for key, node in gradients.items()]
        lines += [f"new {key}: {node}" for key, node in updates.items()]
        return "\n".join(lines)


def type_of(node: fx.Node) -> TensorType:
    return node.meta["type"]  # type: ignore[no-any-return]


def runs_on(node: fx.Node) -> RunsOn:
    return origin_of(node)[0].meta.get("when", RunsOn.EVERY)  # type: ignore[no-any-return]


def result_types(node: fx.Node) -> Sequence[TensorType | None]:
    type = node.meta["type"]
    return type if isinstance(type, list) else [type]


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def origin_of(value: fx.Node) -> tuple[fx.Node, int]:
    """The node that computes a value, and which of its results that is."""
    return value.args if is_item(value) else (value, 0)  # type: ignore[return-value]


def operands(node: fx.Node) -> list[tuple[str, fx.Node]]:
    """The tensors among its arguments, in order, each with the argument's name."""
    return [
        (name, each)
        for name, value in node.kwargs.items()
        for each in (value if isinstance(value, list | tuple) else (value,))
        if isinstance(each, fx.Node)
    ]


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def name_of(target: Any) -> str:
    return str(target.__name__).removesuffix(".default")


def _identifier(key: str) -> str:
    return "".join(each if each.isascii() and each.isalnum() else "_" for each in key)


def _line(node: fx.Node) -> str:
    shown = dict(node.kwargs)
    if isinstance(node.target, OpOverload):
        names, defaults, *_ = signature_of(node.target)
        unsaid = {name for name, x in zip(names, defaults, strict=True) if shown.get(name, x) == x}
        shown = {name: value for name, value in shown.items() if name not in unsaid}
    arguments = ", ".join(
        str(value) if isinstance(value, fx.Node) else f"{name}={value}"
        for name, value in shown.items()
        if value is not None and name != "device"
    )
    types = result_types(node)
    items = {user.args[1]: user.name for user in node.users if is_item(user)}
    names_ = [items.get(i, "_") for i in range(len(types))] if items else [node.name]
    left = ", ".join(
        f"{n}: {t}" if t and n != "_" else n for n, t in zip(names_, types, strict=False)
    )
    when = f"{node.meta['when']} micro-batch: " if "when" in node.meta else ""
    return when + f"{left} = " * bool(node.users) + f"{name_of(node.target)}({arguments})"
