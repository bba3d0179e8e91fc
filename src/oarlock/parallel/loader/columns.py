"""A schema says where a batch has its samples. It is known or probed, and never guessed.

A schema mirrors a batch. It has a dict for each container, and a `SampleColumn`, a `BatchConstant`
or a `BatchSummary` for each value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.trees import children, is_flat, with_children

_MOST_SAMPLES_TRIED = 8


@dataclass(frozen=True)
class SampleColumn:
    """A column is a tensor, array or list with an entry for each sample along `dim`."""

    dim: int = 0


@dataclass(frozen=True)
class BatchConstant:
    """A constant does not grow with the number of samples. The padded length is one."""


@dataclass(frozen=True)
class BatchSummary:
    """A summary holds only for its own batch: a count, offsets, or concatenated sequences."""

    #: These dims grow with the number of samples.
    dims: tuple[int, ...] = ()


Schema: TypeAlias = "SampleColumn | BatchConstant | BatchSummary | dict[Any, Schema]"


def default_schema(batch: Any) -> Schema:
    """Return the schema for `default_collate`, which stacks all but strings along dim 0."""
    if is_flat(batch) and batch:
        return SampleColumn()
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], str | bytes):
        return SampleColumn()
    if (inner := children(batch)) is not None:
        return {key: default_schema(each) for key, each in inner.items()}
    return SampleColumn() if _shape(batch) else BatchConstant()


def ready_made_schema(batch: Any) -> Schema:
    """Return the schema of a dataset's item that is a batch, with its samples along dim 0."""
    if isinstance(batch, list) and batch:
        if len(kinds := {(type(x), getattr(x, "dtype", 0), len(_shape(x))) for x in batch}) > 1:
            return {key: ready_made_schema(each) for key, each in enumerate(batch)}
        if not issubclass(kinds.pop()[0], Tensor | np.ndarray):
            return SampleColumn()
        if len({len(each) for each in batch if each.ndim}) != 1:
            return SampleColumn()
        raise ArgumentError(
            "The dataset yields whole batches, and one has a list of like tensors, which may be "
            "its samples or its fields. Put fields in a tuple or a dict. Or yield single samples, "
            "and give the loader a batch_size."
        )
    if not is_flat(batch) and (inner := children(batch)) is not None:
        return {key: ready_made_schema(each) for key, each in inner.items()}
    return (
        SampleColumn()
        if any(_shape(batch)) or (isinstance(batch, Tensor) and batch.ndim)
        else BatchConstant()
    )


def probed_schema(collate: Callable[[Sequence[int], int], Any], total: int) -> "Schema | None":
    """Find a `collate_fn`'s schema by collating repeated samples. Return None if that fails.

    `collate` takes the positions of samples among `total`, and a seed.
    """
    for position in range(min(total, _MOST_SAMPLES_TRIED)):
        try:
            trials = [collate([position] * count, seed) for count, seed in ((2, 0), (3, 0), (3, 1))]
            schema = _compared(*trials)
            if all(isinstance(each, BatchConstant) for each in _parts(schema)):
                continue  # The function drops this sample.
            once, twice = (collate([*range(total)] * count, 0) for count in (1, 2))
            return _confirmed(schema, once, twice)
        except Exception:  # It need not accept batches that no loader would give it.
            continue
    return None


def can_be_sliced(schema: Schema) -> bool:
    return not any(isinstance(each, BatchSummary) for each in _parts(schema))


def count_samples(schema: Schema, batch: Any) -> int | None:
    """Return the batch size, or None if the batch has no column or does not fit the schema."""
    lengths = set(_lengths(schema, batch))
    return lengths.pop() if len(lengths) == 1 else None


def sliced(schema: Schema, batch: Any, positions: range) -> Any:
    """Return the batch of those samples. A `BatchSummary` can only be sliced to no samples."""
    if isinstance(schema, dict):
        inner = children(batch) or {}
        return with_children(batch, {k: sliced(x, inner[k], positions) for k, x in schema.items()})
    if isinstance(schema, BatchConstant):
        return batch
    if isinstance(schema, SampleColumn):
        return _narrowed(batch, schema.dim, positions)
    for dim in schema.dims:
        batch = _narrowed(batch, dim, range(0))
    is_count = isinstance(batch, int | float | np.number | Tensor) and not _shape(batch)
    return batch * 0 if is_count else batch


def summaries(schema: Schema, batch: Any) -> list[Any]:
    if isinstance(schema, dict):
        inner = children(batch) or {}
        return [x for key, each in schema.items() for x in summaries(each, inner.get(key))]
    return [batch] if isinstance(schema, BatchSummary) else []


def repadded(schema: Schema, own: Any, whole: Any, positions: range) -> Any:
    """Return the batch `own`, with the columns and constants that its samples have in `whole`.

    It raises a `LookupError` unless the columns differ by padding alone, at one end or the other.
    """
    if isinstance(schema, dict):
        mine, theirs = children(own) or {}, children(whole) or {}
        parts = {key: repadded(x, mine[key], theirs[key], positions) for key, x in schema.items()}
        return with_children(own, parts)
    if isinstance(schema, BatchSummary):
        return own
    wide = sliced(schema, whole, positions)
    if isinstance(schema, BatchConstant):
        return wide
    corners = [wide]
    if isinstance(own, Tensor | np.ndarray) and own.ndim == len(_shape(wide)):
        corners = [wide[tuple(slice(each) for each in own.shape)]]
        corners.append(wide[tuple(slice(-each, None) for each in own.shape)])
    if digest(own) not in map(digest, corners):
        raise LookupError
    return wide


def joined(schema: Schema, batches: Sequence[Any]) -> Any:
    """Return the batch that holds the samples of all these batches."""
    first = batches[0]
    if isinstance(schema, dict):
        inner = [children(each) or {} for each in batches]
        parts = {key: joined(x, [each[key] for each in inner]) for key, x in schema.items()}
        return with_children(first, parts)
    if not isinstance(schema, SampleColumn):
        if len({digest(each) for each in batches}) > 1:
            raise ArgumentError(
                f"The ranks' batches have {list(batches)} in one place, which does not make one "
                "value. Yield single samples, and give the loader a batch_size and a collate_fn."
            )
        return first
    if isinstance(first, list | tuple):
        return type(first)(each for batch in batches for each in batch)
    if len(shapes := {_shape(each)[1:] for each in batches}) > 1:
        raise ArgumentError(
            f"The samples of a batch have different shapes, {sorted(shapes)}, so they do not make "
            "one tensor. Give the loader a batch_size, and a collate_fn that pads them."
        )
    return torch.cat(list(batches)) if isinstance(first, Tensor) else np.concatenate(batches)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape)
    return (len(value),) if isinstance(value, list | tuple) else ()


def _narrowed(column: Any, dim: int, positions: range) -> Any:
    if isinstance(column, list | tuple):
        return column[positions.start : positions.stop]
    # A view would keep the whole batch alive, and could not be viewed in turn.
    if isinstance(column, Tensor):
        return column.narrow_copy(dim, positions.start, len(positions)).contiguous()
    return column.take(positions, dim) if positions else column[(*[slice(None)] * dim, slice(0))]


def _parts(schema: Schema) -> Iterator[SampleColumn | BatchConstant | BatchSummary]:
    if isinstance(schema, dict):
        for each in schema.values():
            yield from _parts(each)
    else:
        yield schema


def _lengths(schema: Schema, batch: Any) -> Iterator[int | None]:
    if isinstance(schema, dict):
        if (inner := children(batch)) is None or inner.keys() != schema.keys():
            yield None
            return
        for key, each in schema.items():
            yield from _lengths(each, inner[key])
    elif isinstance(schema, SampleColumn):
        yield shape[schema.dim] if len(shape := _shape(batch)) > schema.dim else None


def _compared(two: Any, three: Any, reseeded: Any) -> Schema:
    """Derive a schema from batches of one sample: twice, thrice, and thrice with another seed."""
    inner = [children(each) for each in (two, three, reseeded)]
    if all(each is not None and each.keys() == (inner[0] or {}).keys() for each in inner):
        trials = [each or {} for each in inner]
        return {key: _compared(*(each[key] for each in trials)) for key in trials[0]}
    sizes = list(zip(_shape(two), _shape(three), strict=True))
    grown = tuple(dim for dim, (before, after) in enumerate(sizes) if before != after)
    if not grown:
        return BatchConstant() if digest(two) == digest(three) else BatchSummary()
    if grown[1:] or sizes[grown[0]] != (2, 3):
        return BatchSummary(grown)
    entries = {digest(_narrowed(three, grown[0], range(i, i + 1))) for i in range(3)}
    # Entries that differ for equal samples, and not by chance, say where in the batch they are.
    is_positional = len(entries) > 1 and digest(three) == digest(reseeded)
    return BatchSummary(grown) if is_positional else SampleColumn(grown[0])


def _confirmed(schema: Schema, once: Any, twice: Any) -> Schema:
    """One sample may have nothing to count, so a constant must also survive doubling the batch."""
    if isinstance(schema, dict):
        single, double = children(once) or {}, children(twice) or {}
        if single.keys() != schema.keys() or double.keys() != schema.keys():
            return BatchSummary()
        return {key: _confirmed(each, single[key], double[key]) for key, each in schema.items()}
    if isinstance(schema, BatchConstant) and not _are_close(once, twice):
        return BatchSummary()
    return schema


def _are_close(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and first.is_floating_point() and first.shape == second.shape:
        return torch.allclose(first, second, equal_nan=True)
    return digest(first) == digest(second)
