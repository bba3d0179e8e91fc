"""Ranks compare their steps by digests, which are equal on all ranks for equal values."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.base._torch import version_of
from oarlock.checkpoint.blocks import Scratch
from oarlock.parallel.fingerprints import digest_of

#: A tensor of this size is read again only once PyTorch has counted a write to it.
_LARGE_BYTES = 2**16


class ValueDigests:
    """This computes digests of tensors' values, and caches those of large or GPU tensors."""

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
