"""Digests that are equal on all ranks for equal values, by which the ranks compare their steps."""

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.base._torch import version_of
from oarlock.checkpoint.blocks import Scratch

#: A tensor of this size is read again only once PyTorch has counted a write to it.
_LARGE_BYTES = 2**16
_PARTS = 8


def digest_of(value: object) -> int:
    """Unlike `hash`, it does not depend on the process."""
    return xxhash.xxh3_64_intdigest(repr(value).encode()) >> 1


def byte_sums(tensor: Tensor) -> list[int]:
    """A coarse digest, for which a GPU's tensor need not be copied to the host.

    >>> byte_sums(torch.arange(40)) == byte_sums(torch.arange(40).flip(0))
    False
    """
    parts = tensor.contiguous().view(-1).view(torch.uint8).tensor_split(_PARTS)
    return torch.stack([each.sum() for each in parts]).tolist()


class Contents:
    """Digests of tensors' values."""

    def __init__(self) -> None:
        self._scratch, self._known = Scratch(), WeakIdKeyDictionary()

    def digest(self, tensor: Tensor) -> int:
        if tensor.is_meta:
            return 0
        # Reading a GPU's tensor stalls the step, however small it is.
        if (tensor.is_cpu and tensor.nbytes < _LARGE_BYTES) or tensor.is_inference():
            return self._read(tensor)
        version = version_of(tensor), tensor.data_ptr()
        if self._known.get(tensor, (None,))[0] != version:
            self._known[tensor] = version, self._read(tensor)
        return self._known[tensor][1]  # type: ignore[no-any-return]

    def _read(self, tensor: Tensor) -> int:
        return digest_of(self._scratch.fingerprint(tensor.detach()))
