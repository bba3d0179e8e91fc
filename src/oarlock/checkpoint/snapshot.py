"""A snapshot copies a rank's pieces, so that a thread can write them while training goes on."""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oarlock.checkpoint.blocks import bytes_in_place
from oarlock.checkpoint.streamed import fetched

_ALIGNMENT = 64

# Faulting new pages in takes longer than filling them, so the last save's are used again.
_spare: list[mmap.mmap] = []
os.register_at_fork(after_in_child=_spare.clear)


@contextlib.contextmanager
def snapshot_of(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield contiguous CPU copies. After the block the kernel may take their memory back."""
    sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
    memory = _memory(max(sum(sizes), 1))
    buffers = torch.frombuffer(memory, dtype=torch.uint8)[: sum(sizes)].split(sizes)
    copies = [
        _copy(fetched(x), buffer[: x.nbytes]) for x, buffer in zip(tensors, buffers, strict=True)
    ]
    del tensors
    yield copies
    if _advise(memory, "MADV_FREE"):
        _spare[:] = [memory]


def _copy(tensor: Tensor, buffer: Tensor) -> Tensor:
    copy = buffer.view(tensor.dtype).view(tensor.shape)
    if torch.get_num_threads() > 1 or (data := bytes_in_place(tensor)) is None:
        return copy.copy_(tensor)
    buffer.numpy().data[:] = data  # `memcpy` writes past the cache, and PyTorch's loop does not
    return copy


def _memory(nbytes: int) -> mmap.mmap:
    if _spare and len(spare := _spare.pop()) >= nbytes:
        return spare
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    _advise(memory, "MADV_HUGEPAGE")
    _advise(memory, "MADV_DONTFORK")  # or a loader's workers would keep a copy alive
    return memory


def _advise(memory: mmap.mmap, advice: str) -> bool:
    """Call `madvise`, and return whether this system knows the advice."""
    try:
        memory.madvise(getattr(mmap, advice))
    except (AttributeError, OSError):
        return False
    return True
