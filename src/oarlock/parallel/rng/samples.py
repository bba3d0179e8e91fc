"""This module finds the samples in a tensor, and whether a call gives each its own drawn value."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from oarlock.parallel.rng.functions import tensors_among

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")
_ELEMENTWISE = {
    *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")),
    *("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "maximum", "minimum"),
    *("where", "lerp", "masked_fill", "addcmul", "addcdiv", "multiply", "copy"),
}
_WITH_WEIGHT = {"linear", "matmul", "mm", "conv1d", "conv2d", "conv3d"}


class Samples(NamedTuple):
    """This record holds what a model's inputs show of the local batch."""

    #: The number of samples is one of these.
    counts: Collection[int]
    #: These are the sizes of the inputs' other dims.
    widths: Collection[int] = ()

    @staticmethod
    def of(shapes: Sequence[Sequence[int]], dims: int, loaded: int | None) -> "Samples":
        """The samples lie along one of the first `dims` dims, unless the loader counted them."""
        if loaded is not None and any(loaded in each[:2] for each in shapes):
            widths = {x for each in shapes for x in each if x != loaded or each.count(x) > 1}
            return Samples({loaded}, widths)
        counts = {size for each in shapes for size in each[:dims]}
        return Samples(counts, {size for each in shapes for size in each[dims:]})

    def dim_of(self, tensor: Tensor) -> int | None:
        """Return the dim that holds the samples of a tensor of the batch, if only one can."""
        if tensor.is_nested or len(self.counts) != 1:
            return None
        dims = [dim for dim, size in enumerate(tensor.shape) if size in self.counts]
        is_transposed = len(dims) == 1 and len(tensor) in self.widths and 1 not in self.counts
        return dims[0] if dims and (dims[0] == 0 or is_transposed) else None


def is_elementwise(func: Any) -> bool:
    return getattr(func, "__name__", "").strip("_") in _ELEMENTWISE


def spans_samples(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], drawn: Tensor, batch: Tensor, dim: int
) -> bool | None:
    """Return whether the call pairs `drawn` with the samples that lie along `dim` of `batch`.

    It is false if every sample meets all the same values, and None if the call does not show it.
    """
    name, has_several = getattr(func, "__name__", "").strip("_"), batch.shape[dim] != 1
    if is_elementwise(func):
        aligned = dim + drawn.ndim - batch.ndim
        return aligned >= 0 and (drawn.shape[aligned] != 1 if has_several else None)
    if name in ("cat", "concat") and has_several:
        along = args[1] if args[1:] else kwargs.get("dim", 0)
        return along % batch.ndim != dim or None
    if not args[1:] or args[0] is not batch:
        return None
    if name in _WITH_WEIGHT and (drawn.ndim <= 2 or name.startswith("conv")):
        return False if dim < batch.ndim - 1 else None
    if name in ("index_select", "index_fill") and args[2:] and args[2] is drawn:
        return bool(args[1] % batch.ndim == dim)
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    is_only_index = [id(x) for x in tensors_among(index)] == [id(drawn)] and drawn.ndim == 1
    if name in ("getitem", "setitem") and is_only_index:
        if any(each is None or isinstance(each, list | range) for each in index):
            return None
        at = next(place for place, each in enumerate(index) if each is drawn)
        is_from_end = any(each is Ellipsis for each in index[:at])
        return (at + batch.ndim - len(index) if is_from_end else at) == dim
    return None
