"""`sparse_embedding` makes a `SparseEmbedding` a layer of a program.

The scope holds the module. To the program it is a parameter of one element, the anchor, whose
gradient is the norm of the rows'. Each run keeps that gradient apart, so that runs may overlap.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.base.dtypes import DTypeLike, dtype_name, to_torch_dtype
from oarlock.base.errors import ArgumentError, ArgumentTypeError, UsageError, unknown_name
from oarlock.compat.graph import names
from oarlock.compat.graph.appending import kernel, own
from oarlock.compat.graph.block import Block
from oarlock.compat.graph.building import CURRENT, building_in, program_guard
from oarlock.compat.graph.free_size import FREE, declared
from oarlock.compat.graph.program import SCOPE
from oarlock.compat.graph.record import record
from oarlock.compat.graph.scope import Scope
from oarlock.compat.graph.sequences import Sequences
from oarlock.compat.graph.state import lod_of, with_lod_of
from oarlock.compat.graph.variable import Value, Variable
from oarlock.compat.layers import initializer
from oarlock.compat.layers.parameters import Attr, ParameterFactory, as_attr
from oarlock.graph.program import TensorType
from oarlock.sparse import bags
from oarlock.sparse.anchor_gradient import accumulate
from oarlock.sparse.client import TableClient
from oarlock.sparse.embedding import SparseEmbedding, client_of
from oarlock.sparse.entries import AdmissionPolicy, ShowClickEntry
from oarlock.sparse.gradient import TableGradient
from oarlock.sparse.ids import as_id, flat_ids
from oarlock.sparse.rules import RowUpdateRule
from oarlock.sparse.spec import DEFAULT_INIT, Init, TableSpec

_TABLE_CLASSES = ("MemorySparseTable", "CommonSparseTable")


class OpenTable(NamedTuple):
    """This holds a table and its gradient for the length of one run."""

    client: TableClient
    gradient: TableGradient


def sparse_embedding(
    input: Variable,
    size: Sequence[int],
    padding_idx: int | None = None,
    is_test: bool = False,
    entry: AdmissionPolicy | None = None,
    table_class: str = "MemorySparseTable",
    param_attr: Attr = None,
    dtype: DTypeLike = "float32",
    slot: int | None = None,
) -> Value:
    """Look up rows of width `size[1]` for any int64 ids.

    They replace the ids' last axis if its size is 1.

    The same name in `param_attr` is the same table. `size[0]` and `slot` have no effect.
    """
    layer, attr = ParameterFactory("sparse_embedding", None, dtype), as_attr(param_attr)
    _check(input, size, table_class, dtype)
    name = attr.name or names.generate(f"{layer.name}.w")
    spec = TableSpec(name, size[1], *_first_values(attr.initializer), entry)
    anchor = layer.weight(replace(attr, name=name, initializer=initializer.Constant()), [1])
    shape = declared(input.shape)
    shape = shape[:-1] if shape[1:] and shape[-1] == 1 else shape
    trains = attr.trainable and not is_test
    arguments = {
        "ids": input.squeeze(-1) if len(shape) < input.ndim else input,
        "events": _events(input, entry) if trains else None,
        "table": _opened(spec, anchor),
        "anchor": anchor,
        "padding_idx": None if padding_idx is None else as_id(padding_idx),
        "is_test": not trains,
    }
    type = TensorType((*shape, spec.width), torch.float32)
    return with_lod_of(input, record(sparse_lookup, (), arguments, type, name=layer.name))


def table_of(parameter: Value) -> Variable | None:
    """Return the variable of the parameter's `OpenTable`, or None if it is not a table's anchor."""
    if not isinstance(parameter, Variable):
        return None
    block: Block = parameter.block.program.global_block()
    return block.variables.get(f"{parameter.name}@TABLE")


def table_in(scope: Scope, name: str) -> SparseEmbedding:
    if (slot := scope.find_var(name)) is None or slot.table is None:
        raise UsageError(f"This scope has no table {name}. Run the startup program first.")
    return slot.table  # type: ignore[no-any-return]


def new_table(scope: Scope, spec: dict[str, Any]) -> None:
    given = TableSpec.from_plain(spec)
    (scope.find_var(given.name) or scope.var(given.name)).table = SparseEmbedding(
        given.width, entry=given.entry, init=given.init, seed=given.seed, name=given.name
    )


@kernel
def open_table(scope: Scope, name: str, anchor: Tensor) -> OpenTable:
    gradient = TableGradient()
    if anchor.requires_grad:
        anchor.register_hook(lambda zero: accumulate(zero.clone(), gradient))
    return OpenTable(client_of(table_in(scope, name)), gradient)


@kernel
def sparse_lookup(
    ids: Tensor,
    events: Tensor | None,
    table: OpenTable,
    anchor: Tensor,
    padding_idx: int | None,
    is_test: bool,
) -> Tensor:
    gradient = None if is_test else table.gradient
    rows = table.client.lookup(flat_ids(ids), events, padding_idx, anchor, gradient)
    return bags.shaped(rows, [ids.shape])[0]


def events_by_id(ids: Tensor, lod: Sequences | None, counts: list[Tensor]) -> Tensor:
    lengths = lod.sizes if lod else np.ones(len(ids), np.int64)
    return bags.events_by_id(counts, lengths * ids.shape[1:].numel())


def update_table(
    table: OpenTable, anchors: Tensor, learning_rate: Tensor, rule: RowUpdateRule
) -> None:
    """Step the table. The rule's own rate is the parameter's factor on the learning rate."""
    table.client.step(table.gradient, anchors, rule.times(float(learning_rate)))


def _check(ids: Variable, size: Sequence[int], table_class: str, dtype: DTypeLike) -> None:
    if not isinstance(ids, Variable) or ids.dtype not in (torch.int64, torch.int32):
        raise ArgumentTypeError(f"sparse_embedding takes a variable of int64 ids, not {ids!r}.")
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ArgumentError(f"size is [any number, the width of a row], not {size!r}.")
    if table_class not in _TABLE_CLASSES:
        raise unknown_name("table_class", str(table_class), _TABLE_CLASSES)
    if (kind := to_torch_dtype(dtype)) is not torch.float32:
        raise ArgumentError(f"A table's rows are float32, not {dtype_name(kind)}.")


def _first_values(given: initializer.Initializer | None) -> tuple[Init, int]:
    """Return the distribution and the seed.

    The default seed is the program's, since all trainers must agree.
    """
    seed = getattr(given, "seed", 0) or CURRENT.startup.random_seed
    match given:
        case None:
            return DEFAULT_INIT, seed
        case initializer.Constant(value):
            return ("uniform", value, value), seed
        case initializer.Uniform(low, high):
            return ("uniform", low, high), seed
        case initializer.TruncatedNormal(mean, deviation):
            return ("truncated", mean, deviation), seed
        case initializer.Normal(mean, deviation):
            return ("normal", mean, deviation), seed
    raise ArgumentError(
        "A table's rows start as Uniform, Normal, TruncatedNormal or Constant, not "
        f"{type(given).__name__}."
    )


def _opened(spec: TableSpec, anchor: Variable) -> Variable:
    startup, plain = CURRENT.startup.global_block(), spec.as_plain()
    made = (x.kwargs["spec"] for x in CURRENT.startup.graph.nodes if x.target is new_table)
    if (earlier := next((x for x in made if x["name"] == spec.name), None)) is None:
        with program_guard(CURRENT.startup):
            record(new_table, (), {"scope": startup.var(SCOPE), "spec": plain}, [], effect=True)
    elif earlier != plain:
        raise ArgumentError(f"There is already {TableSpec.from_plain(earlier)}, so not {spec} too.")
    if (table := table_of(own(anchor))) is None:
        # A table's first lookup may be in a branch, but its update never is.
        with building_in(block := CURRENT.main.global_block()):
            arguments = {"scope": block.var(SCOPE), "name": spec.name, "anchor": anchor}
            block.overwrite(key := f"{spec.name}@TABLE", record(open_table, (), arguments, None))
            table = block.declare(Variable(block, key, None))
    return table


def _events(ids: Variable, entry: AdmissionPolicy | None) -> Value:
    if not isinstance(entry, ShowClickEntry):
        return None
    counts = {name: CURRENT.main.current.find(name) for name in (entry.show_name, entry.click_name)}
    if missing := [name for name, each in counts.items() if each is None]:
        raise ArgumentError(
            f"The ShowClickEntry lacks {missing[0]}. Make that variable before the embedding."
        )
    pair = [counts[entry.show_name], counts[entry.click_name]]
    arguments = {"ids": ids, "lod": lod_of(ids) if ids.lod else None, "counts": pair}
    return record(events_by_id, (), arguments, TensorType((FREE, 2), torch.float32))
