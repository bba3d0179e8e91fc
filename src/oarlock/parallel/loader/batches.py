"""Working on a batch of any structure, column by column.

A column is a tensor or an array with a row for each sample, or a list of strings or numbers.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.base.errors import ArgumentError


def map_columns(function: Callable[[Any], Any], batch: Any) -> Any:
    """The same structure, with `function` applied to each column."""
    if isinstance(batch, Tensor | np.ndarray):
        return function(batch) if batch.ndim else batch
    if isinstance(batch, Mapping):
        return with_items(batch, {key: map_columns(function, each) for key, each in batch.items()})
    if isinstance(batch, list | tuple):
        if all(isinstance(each, str | bytes | int | float) for each in batch):
            return function(batch)
        return with_items(batch, dict(enumerate(map_columns(function, each) for each in batch)))
    return batch


def with_items(batch: Any, items: dict[Any, Any]) -> Any:
    """A copy of a mapping or sequence, of the same class, with some items replaced."""
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
        result.update(items)
        return result
    values = [items.get(index, each) for index, each in enumerate(batch)]
    return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)


def columns(batch: Any) -> list[Any]:
    found: list[Any] = []
    map_columns(found.append, batch)
    return found


def count_rows(batch: Any) -> int:
    return max(map(len, columns(batch)), default=0)


def checked_rows(batch: Any, fewest: int, most: float) -> int:
    """The number of samples, in a batch that is about to be cut."""
    lengths = {len(column) for column in columns(batch)} - {0}
    if len(lengths) != 1 or not fewest <= min(lengths) <= most:
        raise ArgumentError(
            "To be shared out, each tensor of a batch must have one row for each sample in dim 0. "
            f"A batch of up to {most} samples has tensors of {sorted(lengths)} rows."
        )
    return lengths.pop()


def take_rows(batch: Any, rows: range) -> Any:
    return map_columns(lambda column: column[rows.start : rows.stop], batch)
