"""These functions tell an optimizer that sharding has replaced its parameters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, optim

from oarlock.parallel.update import _torch
from oarlock.parallel.update.optimizers import parameters_of, with_inner
from oarlock.tensor.replaced import current, replaced_among


def replace_parameters(optimizer: optim.Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    """Put each new parameter in the place of its key: in groups, state and any other table."""
    for each in with_inner(optimizer):
        for table in (*vars(each).values(), *(x for y in each.param_groups for x in y.values())):
            if isinstance(table, list):
                table[:] = [new.get(x, x) if isinstance(x, Tensor) else x for x in table]
            elif isinstance(table, dict):
                table.update({new[x]: dict.pop(table, x) for x in new if x in table.keys()})  # noqa: SIM118
            elif isinstance(table, set):
                table ^= {x for old in new if old in table for x in (old, new[old])}
    _answer_to_old_parameters(optimizer)


def follow_replaced(optimizer: optim.Optimizer) -> None:
    """Catch up with parameters that were sharded earlier, or by another step, without it."""
    if replaced := replaced_among(parameters_of(optimizer)):
        replace_parameters(optimizer, {each: current(each) for each in replaced})


class _State(defaultdict[Any, Any]):
    """This `state` table also answers to a parameter that a script took before sharding."""

    def __missing__(self, key: Any) -> Any:
        return super().__missing__(key) if current(key) is key else self[current(key)]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(current(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(current(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(current(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(current(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(current(key), *default)

    def __reduce__(self) -> Any:
        return defaultdict, *super().__reduce__()[1:]


def _answer_to_old_parameters(optimizer: optim.Optimizer) -> None:
    """Install `_State` tables. Optimizers that share their state go on sharing it."""
    tables: dict[int, tuple[object, _State]] = {}
    for each in with_inner(optimizer):
        if type(state := vars(each).get("state")) is defaultdict:
            each.state = tables.setdefault(id(state), (state, _State(dict, state)))[1]
            _torch.call_after_loads(each, _answer_to_old_parameters)  # a load makes a new table
