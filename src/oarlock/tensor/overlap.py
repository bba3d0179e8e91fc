"""Which plain tensors lie in the same memory."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor


def overlapping(tensors: Mapping[str, Tensor]) -> set[str]:
    """The keys of those that may share an element with another."""
    by_storage = defaultdict(list)
    for key, each in tensors.items():
        if not each.is_sparse and each.numel():
            by_storage[each.untyped_storage()].append(key)
    pairs = (pair for keys in by_storage.values() for pair in itertools.combinations(keys, 2))
    return {x for a, b in pairs if not are_side_by_side(tensors[a], tensors[b]) for x in (a, b)}


def are_side_by_side(first: Tensor, second: Tensor) -> bool:
    """Whether, in their one storage, one ends before the other starts. Empty ones cannot tell."""
    if not (first.numel() and second.numel()):
        return False
    return _end(first) <= _start(second) or _end(second) <= _start(first)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _start(tensor) + (last + 1) * tensor.itemsize
