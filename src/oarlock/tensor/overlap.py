"""Which plain tensors lie in the same memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from torch import Tensor

_Key = TypeVar("_Key", bound=Hashable)


def overlapping(tensors: Mapping[_Key, Tensor]) -> set[_Key]:
    """The keys of those whose span, from the first element to the last, meets another's."""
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


def _span(tensor: Tensor) -> range:
    """An empty shard counts as one element, so that its rank finds what the others do."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * step for size, step in sizes) if tensor.numel() else 0
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + last + 1) * tensor.itemsize)
