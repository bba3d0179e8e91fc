"""Passes over a rank's program. None changes what it computes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from oarlock.graph._torch import OpOverload
from oarlock.graph.analysis import memory
from oarlock.graph.codegen import BINDINGS_WITH_OUT, split_arguments
from oarlock.graph.kernels import ops, pipeline_ops
from oarlock.graph.program import (
    InputRole,
    Program,
    RunsOn,
    TensorType,
    is_input_or_working_copy,
    is_item,
    is_random,
    meta_of,
    operands,
    origin_of,
    result_types,
    runs_on,
    type_of,
    update_meta,
)
from oarlock.graph.sizes import is_symbolic
from oarlock.spmd import collectives

aten = torch.ops.aten

_SMALLEST_KEPT_BYTES = 2**20

#: Operators that can write over an operand: the overload that does, and its name for the place.
_OVERWRITING: dict[Any, tuple[Any, str]] = {
    **{each: (each, "out") for each in BINDINGS_WITH_OUT},
    **{
        getattr(aten, f"{name}_backward").default: (
            getattr(aten, f"{name}_backward").grad_input,
            "grad_input",
        )
        for name in ("threshold", "gelu", "silu", "tanh", "sigmoid")
    },
    **{getattr(aten, name).default: (getattr(aten, name).out, "out") for name in ("gelu", "silu")},
    aten.relu.default: (aten.relu_.default, "self"),
    ops.cross_entropy_backward: (ops.cross_entropy_backward, "out"),
    ops.add_rows: (ops.add_rows, "out"),
}


def optimize(program: Program, overlaps: bool, keeps_buffers: bool, fuses: bool = False) -> Program:
    if fuses:
        _fuse(program)
    _reduce_in_place(program)
    if overlaps:  # before the next, which must know how long a collective reads its operands
        _overlap(program)
    _overwrite_operands(program)
    _start_sums_in_place(program)
    if keeps_buffers:
        _keep_gradient_buffers(program)
    return program


def kept_buffers(program: Program) -> dict[str, fx.Node]:
    """The inputs that are only memory, which the executor keeps from step to step."""
    return {key: node for key, node in program.inputs.items() if meta_of(node).is_kept_buffer}


def _keep_gradient_buffers(program: Program) -> None:
    """A CPU's allocator gives large blocks back to the kernel, to fault them in again next step."""
    owner = memory.owners(program)
    for key, gradient in program.outputs.gradients.items():
        node = owner[gradient]
        if node.target is aten.mm.default and type_of(node).nbytes >= _SMALLEST_KEPT_BYTES:
            with program.graph.inserting_before(next(iter(program.graph.nodes))):
                buffer = program.add_input(f"gradient of {key}", InputRole.RUNTIME, type_of(node))
            update_meta(buffer, is_kept_buffer=True)
            update_meta(node, overwrites=[buffer])
            node.update_kwarg("out", buffer)


def _spent_test(program: Program) -> Callable[[fx.Node, fx.Node, bool], bool]:
    """Tells whether a value fills memory that nothing needs once this reader is done."""
    owner = memory.owners(program)
    last_reader = memory.last_readers(program, owner)
    # Other micro-batches read these later, or a message that is on its way does.
    lasting = {node for node in owner if runs_on(node) is RunsOn.FIRST}
    lasting |= {
        owner[x.all_input_nodes[0]] for x in program.calls() if x.target is pipeline_ops.send
    }

    def is_spent(value: fx.Node, reader: fx.Node, may_be_permuted: bool) -> bool:
        root = owner[value]
        if root.op == "placeholder" or root in lasting or last_reader[root] is not reader:
            return False
        if any(owner[each] is root and each is not value for each in reader.all_input_nodes):
            return False
        dense = (aten.reshape.default, aten.permute.default)[: 1 + may_be_permuted]
        while value is not root and (value.target in dense or _is_in_place(value)):
            value = memory.viewed(value)  # type: ignore[assignment]
        return value is root

    return is_spent


def _is_in_place(value: fx.Node) -> bool:
    return bool(meta_of(origin_of(value)[0]).overwrites)


def _reduce_in_place(program: Program) -> None:
    is_spent = _spent_test(program)
    for node in program.calls():
        if node.target is collectives.all_reduce:
            first, *others = (each for name, each in operands(node) if name == "tensors")
            if not others and is_spent(first, node, False):
                node.update_kwarg("in_place", True)
                update_meta(node, overwrites=[first])


def _overwrite_operands(program: Program) -> None:
    """It saves memory, and what it writes to is still in the cache."""
    is_spent = _spent_test(program)
    for node in program.calls():
        if node.target not in _OVERWRITING:
            continue
        if not isinstance(next(iter(node.kwargs.values())), fx.Node):
            continue
        alike = [each for _, each in operands(node) if type_of(each) == type_of(node)]
        # A result has its first operand's strides, on which later views rely.
        for index, donor in enumerate(alike if isinstance(node.target, OpOverload) else alike[:1]):
            if is_spent(donor, node, index == 0):
                node.target, name = _OVERWRITING[node.target]
                node.update_kwarg(name, donor)
                update_meta(node, overwrites=[donor])
                break


def _start_sums_in_place(program: Program) -> None:
    """The first micro-batch's gradient becomes the sum, where it is a product of its own."""
    is_spent, owner = _spent_test(program), memory.owners(program)
    for node in (each for each in program.calls() if each.target is pipeline_ops.accumulate):
        term = node.all_input_nodes[0]
        if owner[term].target is aten.mm.default and is_spent(term, node, False):
            node.update_kwarg("in_place", True)


def _overlap(program: Program) -> None:
    """Starts each gather of weights one bucket early, and waits for each collective late.

    At most two run at a time, which bounds the memory that they hold.
    """
    graph, previous_gather = program.graph, None
    for node in [
        x for x in program.calls() if meta_of(x).resharding or x.target is pipeline_ops.pause
    ]:
        if node.target is pipeline_ops.pause:
            previous_gather = None
            continue
        tensors = [each for name, each in operands(node) if name == "tensors"]
        is_of_weights = node.target is collectives.all_gather and all(
            map(is_input_or_working_copy, tensors)
        )
        is_early = (
            is_of_weights
            and previous_gather
            and meta_of(previous_gather).backward == meta_of(node).backward
        )
        meta = meta_of(node)
        results = 0 if meta.overwrites else sum(each.nbytes for each in result_types(node) if each)
        in_flight = TensorType((results + meta.workspace,), torch.uint8)
        with graph.inserting_before(previous_gather if is_early else node):
            start = program.add(
                node.target,
                {**node.kwargs, "sync": False},
                in_flight,
                meta.timing()._replace(resharding=meta.resharding),
            )
        node.target, node.kwargs = collectives.wait, {"started": start}
        update_meta(node, resharding=None, workspace=0, keeps_alive=tensors)
        previous_gather = node if is_of_weights else previous_gather
    _wait_late(graph)


def _wait_late(graph: fx.Graph) -> None:
    #: Each wait that is put off, with what only passes its results on.
    trains: list[list[fx.Node]] = []
    for node in list(graph.nodes):
        needed = [train for train in trains if any(x in train for x in node.all_input_nodes)]
        if node.target is collectives.wait:
            trains.append([node])
        elif needed and (is_item(node) or node.target is pipeline_ops.accumulate):
            needed[0].append(node)
        else:
            overdue = (
                trains
                if node.target is pipeline_ops.pause
                else trains[:-1] * bool(meta_of(node).resharding)
            )
            for train in [each for each in trains if each in needed or each in overdue]:
                trains.remove(train)
                for each in train:
                    node.prepend(each)


def _fuse(program: Program) -> None:
    """Hands each run of ATen operators to Inductor. Collectives and random draws end a run."""

    def kind_of(node: fx.Node) -> RunsOn | None:
        call = origin_of(node)[0]
        is_fusable = isinstance(call.target, OpOverload) and not (
            is_random(call) or meta_of(call).is_working_copy
        )
        return runs_on(node) if is_fusable and not is_symbolic([*call.kwargs.values()]) else None

    runs = [list(run) for kind, run in itertools.groupby(program.graph.nodes, kind_of) if kind]
    for run in runs:
        if sum(memory.viewed(each) is None for each in run) > 1:
            _replace(program, run)
    program.reread_outputs()


def _replace(program: Program, run: Sequence[fx.Node]) -> None:
    inside, graph = set(run), fx.Graph()
    inputs = list(dict.fromkeys(x for node in run for x in node.all_input_nodes if x not in inside))
    outputs = [node for node in run if any(user not in inside for user in node.users)]
    copies = {each: graph.placeholder(f"input_{index}") for index, each in enumerate(inputs)}
    for node in run:
        args, kwargs = (
            (node.args, {}) if is_item(node) else split_arguments(node.target, node.kwargs)
        )
        args, kwargs = fx.map_arg((tuple(args), kwargs), copies.__getitem__)
        copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    # A result that is a view gets memory of its own, as later passes take all results to have.
    graph.output(
        [
            graph.call_function(aten.clone.default, (copies[x],)) if memory.viewed(x) else copies[x]
            for x in outputs
        ]
    )
    is_dynamic = is_symbolic([meta_of(each).type for each in inputs])
    compiled: Callable[..., Any] = torch.compile(fx.GraphModule({}, graph), dynamic=is_dynamic)

    def fused(tensors: Sequence[torch.Tensor]) -> Any:
        return compiled(*tensors)

    with program.graph.inserting_before(run[0]):
        call = program.add(
            fused,
            {"tensors": inputs},
            [*map(type_of, outputs)],
            meta_of(run[0]).timing()._replace(is_fused=True),
        )
        for index, each in enumerate(outputs):
            each.replace_all_uses_with(program.item(call, index), lambda user: user not in inside)
    for node in reversed(run):
        program.graph.erase_node(node)
