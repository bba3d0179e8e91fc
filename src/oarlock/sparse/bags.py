"""A bag is the run of ids that one example has. This module pools the rows of each bag."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.sparse.ids import add_rows

MODES = ("sum", "mean", "max")


class _Sum(torch.autograd.Function):
    """This sums each bag.

    `embedding_bag`'s backward would sort the ids, which here are in order.
    """

    @staticmethod
    def forward(context: Any, rows: Tensor, owners: Tensor, count: int) -> Tensor:
        context.owners = owners
        return add_rows(rows.new_zeros(count, rows.shape[1]), owners, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, context.owners.to(gradient.device)), None, None


def pooled(rows: Tensor, lengths: np.ndarray, mode: str) -> Tensor:
    """Return one row for each bag. An empty bag gives zeros."""
    if len(rows) == len(lengths) and lengths.all():
        return rows
    if mode == "max":
        starts = torch.from_numpy(lengths.cumsum() - lengths).to(rows.device)
        return F.embedding_bag(torch.arange(len(rows), device=rows.device), rows, starts, mode=mode)
    sums: Tensor = _Sum.apply(rows, owners_of(lengths), len(lengths))
    return sums if mode == "sum" else sums / rows.new_tensor(lengths.clip(1)[:, None])


def owners_of(lengths: np.ndarray) -> Tensor:
    """Return the number of the bag that each item belongs to."""
    return torch.from_numpy(np.arange(len(lengths)).repeat(lengths))


def events_by_id(counts: Sequence[Tensor], lengths: np.ndarray) -> Tensor:
    """Repeat each example's show and click for each of its ids."""
    if any(each.numel() != len(lengths) for each in counts):
        raise ArgumentError(
            f"Each of the {len(lengths)} examples needs one show and one click, but there are "
            f"{' and '.join(str(each.numel()) for each in counts)}."
        )
    columns = [each.detach().reshape(-1).to("cpu", torch.float32) for each in counts]
    return torch.stack(columns, 1).index_select(0, owners_of(lengths))


def shaped(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Split one lookup's rows into those of each tensor that it was made for."""
    pieces = rows.split([*map(math.prod, shapes)]) if shapes[1:] else [rows]
    return [
        piece if len(shape) == 1 else piece.reshape(*shape, rows.shape[1])
        for piece, shape in zip(pieces, shapes, strict=True)
    ]
