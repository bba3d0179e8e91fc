"""This module makes several optimizers, such as Muon and AdamW, act as one."""

import itertools
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from torch import Tensor, optim

from oarlock.parallel.update.optimizers import parameters_of


class CombinedOptimizer(optim.Optimizer):
    """It keeps no state of its own, so each optimizer can still be scheduled, saved and loaded."""

    def __init__(self, optimizers: Sequence[optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.defaults = dict(ChainMap(*(each.defaults for each in optimizers)))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> "_States":  # type: ignore[override]
        return _States(self.optimizers)

    def step(self) -> None:  # type: ignore[override]
        for each in self.optimizers:
            each.step()

    def state_dict(self) -> dict[str, Any]:
        """Return the state as that of one optimizer with all their groups."""
        state: dict[int, Any] = {}
        groups = []
        for each, start in zip(self.optimizers, self._starts(), strict=False):
            own = each.state_dict()
            state |= {start + index: value for index, value in own["state"].items()}
            groups += _renumbered(own["param_groups"], start)
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, bounds = iter(state_dict["param_groups"]), itertools.pairwise(self._starts())
        for each, (start, stop) in zip(self.optimizers, bounds, strict=True):
            state = {i - start: x for i, x in state_dict["state"].items() if start <= i < stop}
            own = _renumbered([next(groups) for _ in each.param_groups], -start)
            each.load_state_dict({"state": state, "param_groups": own})

    def _starts(self) -> list[int]:
        counts = (len(parameters_of(each)) for each in self.optimizers)
        return [*itertools.accumulate(counts, initial=0)]


def members_of(optimizer: optim.Optimizer | None) -> list[optim.Optimizer]:
    """Return the optimizers that the script has made: one, none, or those of a list."""
    if isinstance(optimizer, CombinedOptimizer):
        return [*optimizer.optimizers]
    return [] if optimizer is None else [optimizer]


class _States(ChainMap[Tensor, Any]):
    """Each parameter's state lies with the optimizer that has the parameter."""

    def __init__(self, optimizers: Sequence[optim.Optimizer]) -> None:
        super().__init__(*(each.state for each in optimizers))
        self._optimizers = optimizers

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._table_of(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._table_of(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._table_of(parameter)[parameter]

    def _table_of(self, parameter: Tensor) -> Any:
        return next(x.state for x in self._optimizers if parameter in set(parameters_of(x)))


def _renumbered(groups: Sequence[dict[str, Any]], by: int) -> list[dict[str, Any]]:
    return [{**each, "params": [index + by for index in each["params"]]} for each in groups]
