"""This module has `SparseEmbedding`, and steps its rows after an optimizer's step."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from oarlock.base._torch import uncompiled
from oarlock.base.errors import ArgumentError, ArgumentTypeError, unknown_name
from oarlock.sparse import bags
from oarlock.sparse.anchor_gradient import accumulate
from oarlock.sparse.client import TableClient
from oarlock.sparse.contents import Saved, TableContents
from oarlock.sparse.entries import AdmissionPolicy, ShowClickEntry
from oarlock.sparse.gradient import TableGradient
from oarlock.sparse.ids import as_id, flat_ids
from oarlock.sparse.lod import LoDTensor
from oarlock.sparse.rules import RowUpdateRule, Shrink
from oarlock.sparse.spec import DEFAULT_INIT, Init, TableSpec

Ids = Tensor | LoDTensor
#: A pickled table has its rows under this key, which stored files rely on.
_PICKLED_ROWS = "_access"
_TABLES = weakref.WeakSet["SparseEmbedding"]()
_numbers = itertools.count()


class _SlotIds(NamedTuple):
    ids: Tensor
    #: Each example has this many of the ids.
    lengths: np.ndarray
    #: This is the shape of the result, without its last axis.
    shape: Sequence[int]


class SparseEmbedding(nn.Module):
    """This embedding has a row for any 64-bit id, which is made when training first meets the id.

    Give its `parameters()` to an SGD, Adagrad, Adam or AdamW: a step then updates the rows that
    were looked up. In `eval()` nothing changes, and an unknown id reads as zeros. In a job with
    parameter servers, those hold the rows.

    Args:
        mode: Pools each example's rows: `"sum"`, `"mean"` or `"max"`.
        entry: Which ids get a row. By default all do.
        padding_idx: An id that reads as zeros, and that pooling leaves out.
        init: `("uniform", low, high)` or `("normal", mean, deviation)`. `"truncated"` is normal,
            within two deviations.
        seed: A row's starting value depends on this and on its id alone.
        name: By which servers know it. By default, tables are numbered as they are built.

    >>> table = SparseEmbedding(8, mode="sum")
    >>> table(torch.tensor([[2**62, -5], [-5, 7]])).shape, table.num_rows
    (torch.Size([2, 8]), 3)
    """

    def __init__(
        self,
        embedding_dim: int,
        mode: str | None = None,
        *,
        entry: AdmissionPolicy | None = None,
        padding_idx: int | None = None,
        init: Init = DEFAULT_INIT,
        seed: int = 0,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(mode, int):
            raise ArgumentError(
                f"A table takes a width and a mode, and no size. Write SparseEmbedding({mode})."
            )
        if mode not in (None, *bags.MODES):
            raise unknown_name("mode", str(mode), bags.MODES)
        name = name or f"SparseEmbedding_{next(_numbers)}"
        self.embedding_dim, self.mode = embedding_dim, mode
        self.padding_idx = None if padding_idx is None else as_id(padding_idx)
        #: This parameter stands for the rows, to optimizers and to clipping. Its value means
        #: nothing.
        self.anchor = nn.Parameter(torch.zeros(1))
        self._attach(TableClient(TableSpec(name, embedding_dim, init, seed, entry)))

    @property
    def num_rows(self) -> int:
        """Return how many ids have a row."""
        self._client.flush()
        return sum(each.rows for each in self._client.store.shard_stats())

    def ids(self) -> Tensor:
        """Return the ids that have a row, in no particular order."""
        self._client.flush()
        return TableContents(self._client).ids()

    def shrink(self, threshold: float = 0.0, max_age: int = 30, decay: float = 1.0) -> int:
        """Drop rows, and return how many. With servers, every trainer must call this.

        Shows and clicks are first multiplied by `decay`. A row then goes if its score,
        `0.1 * (show - click) + click`, is under `threshold`, or if training has not looked it up
        for more than `max_age` shrinks.
        """
        return self._client.shrink(Shrink(threshold, max_age, decay))

    @overload
    def forward(self, ids: Ids, offsets: Tensor | None = None, **counts: Tensor) -> Tensor: ...
    @overload
    def forward(self, ids: Sequence[Ids], **counts: Tensor) -> list[Tensor]: ...
    def forward(
        self, ids: Ids | Sequence[Ids], offsets: Tensor | None = None, **counts: Tensor
    ) -> Tensor | list[Tensor]:
        """Return the rows, as a new last axis, or with a `mode` one row for each example.

        Args:
            ids: A tensor with the examples along axis 0, or a dataset's `LoDTensor`. A list of
                them gives a list, and is faster than a call for each.
            offsets: Where each example starts in flat ids, as for `nn.EmbeddingBag`.
            counts: Each example's show and click, under the names that a `ShowClickEntry` has.
        """
        return uncompiled(self._look_up)(ids, offsets, counts)  # type: ignore[no-any-return]

    def _look_up(
        self, ids: Ids | Sequence[Ids], offsets: Tensor | None, counts: Mapping[str, Tensor]
    ) -> Tensor | list[Tensor]:
        if not isinstance(ids, list | tuple):
            return self._rows([self._slot(ids, offsets)], counts)[0]
        if offsets is not None or not ids:
            raise ArgumentError("A list of ids cannot be empty, and takes no offsets.")
        return self._rows([self._slot(each, None) for each in ids], counts)

    def extra_repr(self) -> str:
        settings = {"mode": self.mode, "entry": self._client.spec.entry}
        given = (f"{name}={value!r}" for name, value in settings.items() if value)
        return ", ".join([str(self.embedding_dim), *given])

    def _slot(self, given: Any, offsets: Tensor | None) -> _SlotIds:
        if isinstance(given, LoDTensor) and given.levels:
            ids, bounds = flat_ids(given.whole()), given.levels[-1]
            lengths, shape = bounds[1:] - bounds[:-1], ids.shape
        elif offsets is not None:
            ids = flat_ids(given)
            lengths, shape = np.diff(flat_ids(offsets).numpy(), append=len(ids)), given.shape
        else:
            ids = flat_ids(given := given.whole() if isinstance(given, LoDTensor) else given)
            if self.mode and given.dim() != 2:
                raise ArgumentError(
                    "To pool, give ids of shape [examples, ids], a LoDTensor, or offsets, not the "
                    f"shape {list(given.shape)} alone."
                )
            lengths = np.full(given.shape[:1].numel(), given.shape[1:].numel())
            return _SlotIds(ids, lengths, lengths.shape if self.mode else given.shape)
        if lengths.sum() != len(ids) or lengths.min(initial=0) < 0:
            raise ArgumentError(f"The offsets must rise from 0, and stay within {len(ids)} ids.")
        return _SlotIds(ids, lengths, lengths.shape if self.mode else shape)

    def _rows(self, slots: Sequence[_SlotIds], counts: Mapping[str, Tensor]) -> list[Tensor]:
        ids, lengths, _ = slots[0]
        if slots[1:]:
            ids = torch.cat([each.ids for each in slots])
            lengths = np.concatenate([each.lengths for each in slots])
        gradient = self._hooked_gradient() if self.training and self.anchor.requires_grad else None
        events = self._events(slots, counts) if gradient else None
        rows = self._client.lookup(ids, events, self.padding_idx, self.anchor, gradient)
        if self.mode and self.padding_idx is not None:
            rows = rows[(is_real := ids != self.padding_idx).to(rows.device)]
            lengths = bags.owners_of(lengths)[is_real].bincount(minlength=len(lengths)).numpy()
        rows = bags.pooled(rows, lengths, self.mode) if self.mode else rows
        return bags.shaped(rows, [each.shape for each in slots])

    def _events(self, slots: Sequence[_SlotIds], counts: Mapping[str, Tensor]) -> Tensor | None:
        entry = self._client.spec.entry
        names = (entry.show_name, entry.click_name) if isinstance(entry, ShowClickEntry) else ()
        if unknown := [each for each in counts if each not in names]:
            raise ArgumentTypeError(f"{unknown[0]} is no name of this table's ShowClickEntry.")
        if missing := [each for each in names if each not in counts]:
            raise ArgumentTypeError(
                f"The ShowClickEntry lacks {missing[0]}. Pass each example's, by that keyword."
            )
        if not names:
            return None
        pair = [counts[name] for name in names]
        return torch.cat([bags.events_by_id(pair, each.lengths) for each in slots])

    def _hooked_gradient(self) -> TableGradient:
        """Return the gradient, and hook the anchor if need be: a copied or replaced parameter has
        no hooks.
        """
        if (gradient := self._gradient).anchor() is not self.anchor:
            gradient.anchor = weakref.ref(self.anchor)

            def sum_rows(anchor: Any) -> None:
                uncompiled(accumulate)(anchor.grad, gradient)

            self.anchor.register_post_accumulate_grad_hook(sum_rows)
        return gradient

    def _attach(self, client: TableClient) -> None:
        self._client, self._gradient = client, TableGradient()
        self.anchor.no_sync = True  # type: ignore[attr-defined]  # a mean of norms is no norm
        _TABLES.add(self)
        _watch_optimizers()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}rows"] = TableContents(self._client)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        if (saved := state_dict.pop(f"{prefix}rows", None)) is None:
            missing.append(f"{prefix}rows")
        else:
            TableContents(self._client).load(saved)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: x for k, x in vars(self).items() if k not in ("_client", "_gradient")}
        return state | {_PICKLED_ROWS: TableContents(self._client)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy, which has rows of its own in this process."""
        super().__setstate__({k: x for k, x in state.items() if k != _PICKLED_ROWS})
        self._attach(TableContents.private(state[_PICKLED_ROWS]))


def client_of(table: SparseEmbedding) -> TableClient:
    return table._client


def gradient_of(table: SparseEmbedding) -> TableGradient:
    return table._gradient


def private_table(saved: Saved) -> SparseEmbedding:
    """Return a table with the saved rows, which lives in this process."""
    client = TableContents.private(saved)
    table = SparseEmbedding(client.spec.width, name=client.spec.name)
    table._attach(client)
    return table


def table_with(anchor: object) -> SparseEmbedding | None:
    return next((each for each in list(_TABLES) if each.anchor is anchor), None)


def step(table: SparseEmbedding, anchors: Tensor, rule: RowUpdateRule) -> None:
    table.anchor.detach().zero_()  # so that a penalty on all parameters adds no gradient
    table._client.step(table._gradient, anchors, rule)


def tables_of(optimizer: optim.Optimizer) -> list[tuple[SparseEmbedding, dict[str, Any]]]:
    """Return the tables that the optimizer trains, in the order of its parameters, each with its
    group.
    """
    if not (by_anchor := {id(each.anchor): each for each in list(_TABLES)}):
        return []
    pairs = ((id(x), group) for group in optimizer.param_groups for x in group["params"])
    return [(by_anchor[key], group) for key, group in pairs if key in by_anchor]


def _after_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if _TABLES:
        uncompiled(_step_tables)(optimizer)


def _step_tables(optimizer: optim.Optimizer) -> None:
    has_overflowed = getattr(optimizer, "found_inf", None)  # a fused one skips the step itself
    for table, group in tables_of(optimizer):
        if table.anchor.grad is not None and not has_overflowed:
            step(table, table.anchor.grad, RowUpdateRule.of(optimizer, group))


@functools.cache
def _watch_optimizers() -> None:
    """Hook all optimizers.

    This waits for the first table, since a hook slows a sharded model's step.
    """
    register_optimizer_step_post_hook(_after_step)
