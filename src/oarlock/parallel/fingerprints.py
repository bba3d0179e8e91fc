"""These hashes are equal on all ranks for equal values."""

import ctypes

import torch
import xxhash
from torch import Tensor

_PARTS = 8


def digest_of(value: object) -> int:
    """Hash a value's `repr`. Unlike `hash`, the result does not depend on the process."""
    return xxhash.xxh3_64_intdigest(repr(value).encode()) >> 1


def fingerprint(tensor: Tensor) -> int:
    """Hash a plain tensor's bytes, in the order of its elements.

    >>> fingerprint(torch.eye(3)[:, 0]) == fingerprint(torch.tensor([1.0, 0.0, 0.0]))
    True
    """
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse().coalesce()
        return digest_of([fingerprint(entries.indices()), fingerprint(entries.values())])
    dense = tensor.resolve_conj().contiguous()
    if not dense.is_cpu:
        return digest_of(byte_sums(dense).tolist())
    if not dense.data_ptr():  # It is empty, or a subclass that keeps its values elsewhere.
        return 0
    # NumPy is avoided, because a storage that it has seen can never be resized.
    return xxhash.xxh3_64_intdigest((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def byte_sums(tensor: Tensor) -> Tensor:
    """Return a coarse digest, for which a GPU's tensor need not be copied to the host.

    >>> byte_sums(torch.arange(40)).equal(byte_sums(torch.arange(40).flip(0)))
    False
    """
    parts = (
        tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).tensor_split(_PARTS)
    )
    return torch.stack([each.sum() for each in parts])
