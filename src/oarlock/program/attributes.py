"""Lends modules other tensors than their own."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from oarlock.program import _torch


def modules_in(roots: Sequence[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(each for root in roots for each in root.modules()))


@contextlib.contextmanager
def lending(roots: Sequence[nn.Module], stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """The modules hold the stand-ins, given by `id`, and afterwards all that they held before."""
    modules = modules_in(roots)
    tables = [table for each in modules for table in (vars(each), *_torch.tensor_tables(each))]
    originals = [dict(table) for table in tables]
    for table in tables:
        table.update({name: stand_ins.get(id(each), each) for name, each in table.items()})
    try:
        for each in modules:
            _torch.refresh_weight_cache(each)
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)
