"""An origin says whether the local batches that a tensor was computed from are of equal sizes."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from oarlock.comm import world
from oarlock.comm.group import Group


class Origin(NamedTuple):
    #: This is a hash of the rank's batch sizes, so it is equal on all ranks if those are. It is
    #: None if all ranks know that they are.
    sizes: int | None
    #: This is false if a model's inputs did not show their batch. `sizes` then hashes their
    #: lengths.
    is_traced: bool = True
    #: This is false if each rank reads files of its own, and so may take another number of steps.
    is_in_step: bool = True


EVEN = Origin(None)


def combined(origins: Iterable[Origin]) -> Origin:
    found = list(dict.fromkeys(each for each in origins if each.sizes is not None))
    if not found[1:]:
        return found[0] if found else EVEN
    sizes, are_traced, are_in_step = zip(*found, strict=True)
    return Origin(hash(sizes), all(are_traced), all(are_in_step))


class UnevenBatches:
    """This set holds one epoch's uneven batches.

    While it is open, a tensor of unknown origin may come from one of them.
    """

    def __init__(self) -> None:
        self.origin = EVEN

    def add(self, origin: Origin, outlives_epoch: bool) -> None:
        self.origin = combined([self.origin, origin])
        _open[self] = None
        if outlives_epoch and world.is_initialized():
            _kept[world.default_group()] = self

    def close(self) -> None:
        _open.pop(self, None)


_open = weakref.WeakKeyDictionary[UnevenBatches, None]()
_kept = weakref.WeakKeyDictionary[Group, UnevenBatches]()


def untraced() -> Origin:
    """Return the origin of the batches that the script may have turned into plain tensors."""
    kept = _kept.get(world.default_group()) if _kept and world.is_initialized() else None
    return combined(each.origin for each in (*_open, kept) if each)
