"""What modules hold: lending them other tensors, and noticing that something has been changed."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from oarlock.program import _torch

Table = dict[str, Any]
_PLAIN = (bool, int, float, str)


def modules_in(roots: Sequence[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(each for root in roots for each in root.modules()))


@contextlib.contextmanager
def lending(
    roots: Sequence[nn.Module], stand_ins: Mapping[int, Tensor]
) -> Iterator[list[tuple[nn.Module, Table]]]:
    """The modules hold the stand-ins, given by `id`, and afterwards all that they held before."""
    tables = [
        (m, table) for m in modules_in(roots) for table in (vars(m), *_torch.tensor_tables(m))
    ]
    originals = [dict(table) for _, table in tables]
    for _, table in tables:
        table.update({name: stand_ins.get(id(each), each) for name, each in table.items()})
    try:
        yield tables
    finally:
        for (_, table), original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)


class Snapshot:
    """The attributes, hooks and children with which a step was captured. It is asked every step."""

    def __init__(self, roots: Sequence[nn.Module], state: Mapping[str, Tensor]) -> None:
        """The tensors of `state` are read anew by each step, so only their kind matters."""
        modules, known = modules_in(roots), set(map(id, state.values()))
        self._tables: list[Table] = [x for m in modules for x in (vars(m), *_torch.call_tables(m))]
        self._tables += [
            table
            for m in modules
            for table in _torch.tensor_tables(m)
            if any(id(each) not in known for each in table.values() if each is not None)
        ]
        self._values, self._kinds = self._current_values(), _kinds(state)

    def is_current(self, state: Mapping[str, Tensor]) -> bool:
        values = self._current_values()
        if len(values) != len(self._values) or _kinds(state) != self._kinds:
            return False
        return all(map(operator.is_, values, self._values)) or all(
            new is old or (type(new) is type(old) and isinstance(old, _PLAIN) and new == old)
            for new, old in zip(values, self._values, strict=True)
        )

    def _current_values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, filter(None, self._tables))))


def _kinds(state: Mapping[str, Tensor]) -> list[tuple[Any, ...]]:
    return [(type(x), x.dtype, x.shape, _torch.count_hooks(x)) for x in state.values()]
