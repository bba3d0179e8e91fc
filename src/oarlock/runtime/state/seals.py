"""A seal tells whether a tensor may have been written to, without reading it.

A tensor's version misses a write through `.data`, through its storage, or by a kernel that was
given its address. All of those first ask the storage for a writable pointer, and a storage that is
marked as copy-on-write loses that mark when it is asked. With no second owner, nothing is copied.

A broken seal does not prove a write, so whoever finds one computes again what depends on it.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

from torch import Tensor, UntypedStorage

from oarlock.runtime import _torch
from oarlock.tensor._torch import local_of

#: This has the latest seal on each storage. Two steps may share a model, and each puts its own.
_latest = weakref.WeakKeyDictionary[UntypedStorage, "Seal"]()


class Seal:
    def __init__(self, local: Tensor) -> None:
        self._geometry = _geometry_of(local)

    def holds(self, tensor: Tensor) -> bool:
        """Tell whether this rank's shard of the tensor surely has the values that were sealed."""
        return _seal_on(local := local_of(tensor)) is self and _geometry_of(local) == self._geometry


def seal(tensor: Tensor, own_views: int) -> Seal | None:
    """Seal this rank's shard, unless someone may still hold a pointer from earlier.

    NumPy does for a storage that cannot be resized, and DLPack through a tensor besides this one
    and our `own_views`.
    """
    local = local_of(tensor)
    if (found := _seal_on(local)) and found.holds(tensor):
        return found
    storage = local.untyped_storage()
    is_private = storage.resizable() and _torch.tensors_in_memory(local) <= 2 + own_views
    if not (is_private and _torch.mark_copy_on_write(local)):
        return None
    _latest[storage] = new = Seal(local)
    return new


@contextlib.contextmanager
def only_read(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep the seals through a block that writes nothing, but may ask for writable pointers."""
    sealed = [each for each in map(local_of, tensors) if _seal_on(each)] if _latest else []
    for each in sealed:
        each.data_ptr()  # PyTorch refuses to lift the mark in a kernel's parallel loop
    yield
    for each in sealed:
        _torch.mark_copy_on_write(each)


def _seal_on(local: Tensor) -> Seal | None:
    return _latest.get(local.untyped_storage()) if _torch.is_copy_on_write(local) else None


def _geometry_of(local: Tensor) -> tuple[object, ...]:
    return local.storage_offset(), local.shape, local.stride(), local.dtype
