"""An eager model sees this rank's rows. Its loss sees the outputs for the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock.comm import world
from oarlock.comm.pickles import everyones
from oarlock.comm.reduce_op import ReduceOp
from oarlock.parallel.loader.shares import PlainShare
from oarlock.parallel.zero.agenda import serve_until_the_loss
from oarlock.program._torch import pytree
from oarlock.program.trees import flatten


class Share:
    """A rank with no rows runs the first, to join the collectives, and counts for nothing."""

    def __init__(self, batch: Sequence[Tensor]) -> None:
        self._transport = world.member_transport(None)
        largest = max((each for each in batch if each.dim()), key=Tensor.numel, default=None)
        self._total = 1 if largest is None else len(largest)
        self._rows = PlainShare().rows(self._total)
        self._weight = len(self._rows) / max(self._total, 1)

    def of(self, tensor: Tensor) -> Tensor:
        rows = self._rows or range(1)
        return (
            tensor[rows.start : rows.stop]
            if tensor.dim() and len(tensor) == self._total
            else tensor
        )

    def counting_globally(self) -> TorchFunctionMode:
        """For a loss inside the model, whose labels may be padded more on one rank than another."""
        return _GlobalLikelihood(self._weight, self._summed)

    def joined(self, outputs: Any, scalars_only: bool = False) -> Any:
        """Gathers rows, and averages scalars by rows. With `scalars_only`, rows have no data."""
        leaves, spec = flatten(outputs)
        serve_until_the_loss(self._transport.ranks)
        shapes = [tuple(each.shape) if isinstance(each, Tensor) else None for each in leaves]
        counts, *by_leaf = zip(*everyones(self._transport, [len(self._rows), *shapes]), strict=True)
        for index, (leaf, theirs) in enumerate(zip(leaves, by_leaf, strict=True)):
            if not isinstance(leaf, Tensor):
                leaves[index] = leaf if isinstance(leaf, int | float | str) else None
            elif not leaf.dim():
                leaves[index] = (
                    _Averaged.apply(leaf, self._weight) if leaf.is_floating_point() else leaf
                )
            elif lengths := _lengths(theirs, counts):
                whole = leaf.new_empty((sum(lengths), *leaf.shape[1:]), device="meta")
                leaves[index] = whole if scalars_only else _Gathered.apply(leaf, lengths)
        return pytree.tree_unflatten(leaves, spec)

    @staticmethod
    def has_placeholders(tree: Any) -> bool:
        return any(isinstance(each, Tensor) and each.is_meta for each in flatten(tree)[0])

    @staticmethod
    def detached(tree: Any) -> Any:
        leaves, spec = flatten(tree)
        return pytree.tree_unflatten(pytree.tree_map_only(Tensor, Tensor.detach, leaves), spec)

    def _summed(self, count: Tensor) -> Tensor:
        serve_until_the_loss(self._transport.ranks)
        self._transport.all_reduce(count, ReduceOp.SUM, sync=True)
        return count


def _lengths(shapes: Sequence[tuple[int, ...]], counts: Sequence[int]) -> list[int] | None:
    """What each rank adds along dim 0, if that dim is the rows or a multiple of them."""
    each_row = {shape[0] / max(count, 1) for shape, count in zip(shapes, counts, strict=True)}
    if (
        len(each_row) > 1
        or len({shape[1:] for shape in shapes}) > 1
        or not min(each_row).is_integer()
    ):
        return None
    return [count * int(min(each_row)) for count in counts]


class _GlobalLikelihood(TorchFunctionMode):
    """Scales a rank's cross-entropy so that the mean by rows is the whole batch's."""

    def __init__(self, weight: float, summed: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._weight = weight
        self._summed = summed

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func not in (F.cross_entropy, F.nll_loss)
            or kwargs["reduction"] == "none"
            or args[1].is_floating_point()
        ):
            return func(*args, **kwargs)
        total = func(*args, **kwargs | {"reduction": "sum"})
        if kwargs["reduction"] == "mean":
            labels = args[1][args[1] != kwargs["ignore_index"]]
            count = (
                total.new_tensor(len(labels), dtype=torch.float64)
                if kwargs["weight"] is None
                else kwargs["weight"][labels].double().sum()
            )
            total = total / self._summed(count * bool(self._weight)).to(total.dtype)
        return total / (self._weight or 1)


class _Averaged(torch.autograd.Function):
    """Forward, the weighted sum over the ranks. Backward, scaled for the wrapper's averaging."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: float) -> Tensor:
        transport = world.member_transport(None)
        ctx.scale = weight * transport.size
        total = value * weight if weight else torch.zeros_like(value)
        transport.all_reduce(total, ReduceOp.SUM, sync=True)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale, None


class _Gathered(torch.autograd.Function):
    """Forward, all ranks' rows. Backward, this rank's, scaled for the wrapper's averaging."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, lengths: list[int]) -> Tensor:
        transport = world.member_transport(None)
        ctx.lengths, ctx.rank, ctx.shape = lengths, transport.rank, own.shape
        whole = own.new_empty(sum(lengths), *own.shape[1:])
        transport.all_gather(whole.split(lengths), own[: lengths[transport.rank]], sync=True)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = gradient.split(ctx.lengths)[ctx.rank]
        return own * len(ctx.lengths) if len(own) else own.new_zeros(ctx.shape), None
