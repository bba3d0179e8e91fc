"""This module finds plain tensors that lie in the same memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from torch import Tensor

from oarlock.base.errors import UsageError
from oarlock.comm.describe import describe_tensor

_Key = TypeVar("_Key", bound=Hashable)


def overlapping(tensors: Mapping[_Key, Tensor]) -> set[_Key]:
    """Return the keys of the tensors whose span, from first element to last, meets another's."""
    by_storage, found = defaultdict(list), set()
    for key, each in tensors.items():
        if not each.is_sparse:
            by_storage[each.untyped_storage()].append((_span(each), key))
    for spans in by_storage.values():
        (reach, furthest), *rest = sorted(spans, key=lambda pair: pair[0].start)
        for span, key in rest:
            if span.start < reach.stop:
                found |= {furthest, key}
            if span.stop > reach.stop:
                reach, furthest = span, key
    return found


def tied_by_data(tensor: Tensor) -> UsageError:
    return UsageError(
        f"The parameter {describe_tensor(tensor.dtype, tensor.shape)} shares its memory with "
        "another, as after `a.data = b.data`, and the two are sharded apart. To tie them, assign "
        "the parameter itself: `decoder.weight = encoder.weight`. To copy one, use `.clone()`."
    )


def _span(tensor: Tensor) -> range:
    """Return its byte range. An empty shard counts as one element, so that all ranks agree."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * step for size, step in sizes) if tensor.numel() else 0
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + last + 1) * tensor.itemsize)
