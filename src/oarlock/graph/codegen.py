"""Code generation turns a program into a Python function that frees each value after its use."""

import linecache
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from oarlock.graph import _torch
from oarlock.graph._torch import OpOverload
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import Program, RunsOn, is_item, meta_of, name_of, nodes_in, runs_on
from oarlock.graph.sizes import FUNCTIONS, Ratio, Size, is_symbolic

aten = torch.ops.aten

#: This input holds the value of each symbol in the program's sizes.
SIZES = "sizes"
#: This input is called with an operator's error and its result's type, and returns a substitute.
ON_ERROR = "on error"

#: PyTorch's Python bindings parse arguments faster than `torch.ops` does. These take `out=` too.
BINDINGS_WITH_OUT: dict[Any, Any] = {
    **{getattr(aten, x).Tensor: getattr(torch, x) for x in ("add", "sub", "mul", "div")},
    **{
        getattr(aten, x).default: getattr(torch, x)
        for x in ("neg", "exp", "tanh", "rsqrt", "sigmoid")
    },
    aten.pow.Tensor_Scalar: torch.pow,
}
_BINDINGS = BINDINGS_WITH_OUT | {
    aten.reshape.default: torch.reshape,
    aten.permute.default: torch.permute,
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
}


def split_arguments(target: Any, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(target, OpOverload):
        return [], dict(arguments)
    names, defaults, count, *_ = _torch.signature_of(target)
    known = dict(zip(names, defaults, strict=True))
    positional = [arguments.get(name, known[name]) for name in names[:count]]
    named = ((name, value) for name, value in arguments.items() if name not in names[:count])
    return positional, {name: value for name, value in named if value != known.get(name)}


def call(target: Any, arguments: Mapping[str, Any]) -> Any:
    positional, named = split_arguments(target, arguments)
    return target(*positional, **named)


def last_uses(program: Program) -> dict[fx.Node, list[fx.Node]]:
    """Return, for each node, the values that nothing needs after it."""
    last = {each: node for node in program.graph.nodes for each in (node, *node.all_input_nodes)}
    ending = defaultdict(list)
    for value, user in last.items():
        ending[user].append(value)
    return ending


def to_function(
    program: Program,
    instead: Mapping[Any, Callable[..., Any]] | None = None,
    may_fail: Callable[[fx.Node], bool] = lambda _: False,
    before: Mapping[fx.Node, Callable[[], object]] | None = None,
) -> Callable[..., Any]:
    """Return a function from the inputs by key to the results, the gradients and the updates.

    `instead` maps targets to functions that are to be called in their place, and `before` maps
    nodes to functions that are to be called first.

    The function of a pipeline's stage also takes a `MicroBatch`. It is a generator that yields at
    each pause, and returns its outputs if that micro-batch is the last. A program that pauses for
    its caller's gradients is a generator too.

    The function goes on after an error in a node that `may_fail`, because other ranks are waiting
    for its collectives.
    """
    scope: dict[str, Any] = dict(FUNCTIONS)
    #: This numbers the arguments with symbolic sizes, by source. All are computed at the start.
    sized: dict[str, int] = {}

    def constant(value: Any) -> str:
        scope[name := f"k{len(scope)}"] = list(value) if isinstance(value, list) else value
        return name

    def formula(value: Any) -> str:
        if isinstance(value, Size | Ratio):
            return repr(value)
        if hasattr(value, "_make") and is_symbolic(value):
            scope[name := type(value).__name__] = type(value)
            return f"{name}({', '.join(map(formula, value))})"
        return _display(value, formula) if is_symbolic(value) else text(value)

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return f"v_{value.name}"
        if isinstance(value, list | tuple | dict | slice) and nodes_in(value):
            return _display(value, text)
        if value is None or type(value) in (int, bool):
            return repr(value)
        if is_symbolic(value):
            return f"sized[{sized.setdefault(formula(value), len(sized))}]"
        return constant(value)

    lines, ending = ["def step(inputs, batch=None):"], last_uses(program)
    for node in program.graph.nodes:
        if before and node in before:
            lines.append(f"{constant(before[node])}()")
        if node.op == "output":
            results, *tables = node.args[0]
            pairs = (", ".join(f"{key!r}: {text(x)}" for key, x in each.items()) for each in tables)
            lines.append(
                "return [{}], {{{}}}, {{{}}}".format(", ".join(map(text, results)), *pairs)
            )
            break
        if node.op == "placeholder":
            expression = f"inputs[{meta_of(node).key!r}]"
        elif is_item(node):
            expression = f"{text(node.args[0])}[{node.args[1]}]"
        else:
            positional, named = split_arguments(node.target, node.kwargs)
            positional = positional or list(node.args)
            function = (instead or {}).get(node.target) or meta_of(node).kernel
            function = function or _fastest(node.target, positional)
            listed = [*map(text, positional), *(f"{name}={text(x)}" for name, x in named.items())]
            listed += ["batch=batch", f"key={node.name!r}"] * (node.target in pipeline_ops.STATEFUL)
            expression = f"{text(function)}({', '.join(listed)})"
        if node.target is pipeline_ops.pause:
            expression = f"yield {text(node.kwargs.get('tensors'))}"
        else:
            expression = _for_micro_batches(node, expression)
        dropped = f"; del {', '.join(map(text, ending[node]))}" if node in ending else ""
        where = f"  # {name_of(node.target)} {meta_of(node).layer or ''!r}" if node.kwargs else ""
        if not (node.op == "call_function" and may_fail(node)):
            lines.append(f"{text(node)} = {expression}{dropped}{where}")
            continue
        substitute = f"inputs[{ON_ERROR!r}](error, {constant(meta_of(node).type)}, inputs)"
        lines.append(f"try: {text(node)} = {expression}{where}")
        lines.append(f"except Exception as error: {text(node)} = {substitute}")
        lines += [dropped.removeprefix("; ")] * bool(dropped)
    if sized:
        formulas = constant(compile(f"[{', '.join(sized)}]", "<oarlock sizes>", "eval"))
        lines.insert(1, f"sized = eval({formulas}, globals(), inputs[{SIZES!r}])")
    source, file = "\n    ".join(lines) + "\n", f"<oarlock program {id(scope):x}>"
    exec(compile(source, file, "exec"), scope)
    # With the source at hand, a traceback shows the operator and its layer.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    weakref.finalize(function := scope.pop("step"), linecache.cache.pop, file, None)
    return function  # type: ignore[no-any-return]


def _display(container: Any, text: Callable[[Any], str]) -> str:
    if isinstance(container, dict):
        return f"{{{', '.join(f'{key!r}: {text(each)}' for key, each in container.items())}}}"
    if isinstance(container, slice):
        return f"slice({text(container.start)}, {text(container.stop)}, {text(container.step)})"
    items = ", ".join(map(text, container))
    return f"[{items}]" if isinstance(container, list) else f"({items},)"


def _for_micro_batches(node: fx.Node, expression: str) -> str:
    if (when := runs_on(node)) is RunsOn.EVERY or node.target in pipeline_ops.COLLECTING:
        return expression
    if when is RunsOn.FIRST and any(runs_on(x) is not when or x.op == "output" for x in node.users):
        first, others = f"batch.shared.setdefault({node.name!r}, {expression})", "batch.shared"
        return f"{first} if batch.is_first else {others}[{node.name!r}]"
    return f"{expression} if batch.is_{when} else None"


def _fastest(target: Any, positional: list[Any]) -> Any:
    if target in _BINDINGS and isinstance(positional[0], fx.Node):
        return _BINDINGS[target]
    return _torch.unchecked(target) if isinstance(target, OpOverload) else target
