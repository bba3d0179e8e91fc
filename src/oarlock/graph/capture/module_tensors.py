"""Capture and the eager way temporarily replace a module's parameters with other tensors."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from oarlock.graph import _torch


def modules_in(roots: Sequence[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(each for root in roots for each in root.modules()))


@contextlib.contextmanager
def replacing_tensors(
    roots: Sequence[nn.Module], substitutes: Mapping[int, Tensor]
) -> Iterator[None]:
    """Inside this context the modules hold the substitutes, which are given by the originals' `id`.

    Afterwards each module has exactly the attributes that it had before.
    """
    modules = modules_in(roots)
    tables = [table for each in modules for table in (vars(each), *_torch.tensor_tables(each))]
    originals = [dict(table.items()) for table in tables]
    try:
        for table, original in zip(tables, originals, strict=True):
            for name in (name for name, each in original.items() if id(each) in substitutes):
                table[name] = substitutes[id(original[name])]
        for each in modules:
            _torch.refresh_weight_cache(each)
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            if isinstance(table, dict):  # TorchScript's tables cannot gain or lose a name.
                table.clear()
            for name, each in original.items():
                table[name] = each
