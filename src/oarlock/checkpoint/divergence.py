"""Telling a checkpoint that a NaN or an infinity has diverged from one whose state just holds them.

A tensor may be infinite from the start. So it spoils a checkpoint only if an earlier one has it
finite, and that earlier one is what must stay.
"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from oarlock.base.words import listed
from oarlock.checkpoint.readers.native import NativeReader

_MOST_KEYS_LISTED = 3
#: Under loss scaling they overflow now and then, and the step that they are for is skipped.
_MERGED_GRADIENTS = ".merging.gradients."


def last_finite(keys: Collection[str], folders: Iterable[Path]) -> Iterator[tuple[Path, list[str]]]:
    """The first of these checkpoints to have each key finite, with the keys for which it is."""
    left = {key for key in keys if _MERGED_GRADIENTS not in f".{key}"}
    for folder in folders if left else ():
        try:
            reader = NativeReader(folder)
            held = left & reader.entries.keys()
            finite = held - reader.not_finite(held)
        except OSError:  # one that cannot be read is no way back
            continue
        if finite:
            yield folder, sorted(finite)
        if not (left := left - finite):
            return


def describe_divergence(keys: Collection[str], earlier: Iterable[Path]) -> str | None:
    """In words, if a checkpoint in which these keys are not finite is worse than an earlier one."""
    for folder, diverged in last_finite(keys, earlier):
        return (
            f"a NaN or an infinity in {listed(diverged, _MOST_KEYS_LISTED)}, and {folder} has none"
        )
    return None
