"""A process can have glibc keep freed memory, as a GPU's caching allocator does.

By default glibc gives the free end of its heap back to the kernel. A CPU's step frees all its
activations, so the next step would fault each of their pages in again.
"""

import ctypes
import os

#: These are `mallopt`'s numbers for its settings.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
#: glibc never takes a larger block from its heap, and may keep twice as much by itself.
_LARGEST_BLOCK = 2**25

_kept = 2 * _LARGEST_BLOCK


def keep_freed(nbytes: int) -> None:
    """Keep at least so many freed bytes from now on, unless the user has tuned the allocator."""
    global _kept
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None or nbytes <= _kept or _is_tuned():
        return
    _kept = nbytes
    # To set either threshold stops glibc from raising the other as it goes.
    if mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK):
        mallopt(_TRIM_THRESHOLD, nbytes if nbytes < 2**31 else -1)


def _is_tuned() -> bool:
    return any(
        f"MALLOC_{name.upper()}_" in os.environ or name in os.environ.get("GLIBC_TUNABLES", "")
        for name in ("trim_threshold", "mmap_threshold")
    )
