"""An optimizer is loaded by its parameters' names, and need not have taken a step."""

import functools
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.checkpoint.manifest import KeyPath, TensorEntry, key_of
from oarlock.checkpoint.master_weights import MASTER
from oarlock.checkpoint.state import live
from oarlock.checkpoint.state.saved import Destination, Pending, SavedState
from oarlock.comm.describe import describe_tensor

# They choose a kernel for the machine at hand, and leave the update as it is.
_OWN_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class OptimizerLoad:
    def __init__(self, path: KeyPath, optimizer: optim.Optimizer) -> None:
        self.missing: list[str] = []
        self.mismatches: list[str] = []
        self._path = path
        self._optimizer = optimizer
        self._states: dict[int, Pending] = {}
        self._other: Pending = dict
        self._groups: list[dict[str, Any]] = []

    def match(self, saved: SavedState, names: live.TensorNames) -> None:
        path, optimizer = self._path, self._optimizer
        if not saved.has((*path, "hyperparameters")):
            self.missing.append(key_of(path))
            return
        theirs, ours = set(saved.value((*path, "hyperparameters"))), set(optimizer.defaults)
        if theirs - ours and ours - theirs:  # releases of one optimizer only ever add to them
            self.mismatches.append(
                f"{key_of(path)} is of another kind than the one saved, which has "
                f"{sorted(theirs - ours)} where this has {sorted(ours - theirs)}."
            )
        current = optimizer.state_dict()
        self._states = {index: (lambda s=state: s) for index, state in current["state"].items()}  # type: ignore[misc]
        self._other = lambda: {k: v for k, v in current.items() if k != "state"}
        if saved.has((*path, "other")):
            self._other = saved.rebuild((*path, "other"))
        for group, packed, group_names in zip(
            optimizer.param_groups,
            current["param_groups"],
            names.of_parameters(optimizer, path),
            strict=True,
        ):
            settings = {}
            for parameter, index, aliases in zip(
                group["params"], packed["params"], group_names, strict=True
            ):
                name = next((n for n in aliases if saved.has((*path, "settings", n))), None)
                if name is None:
                    self.missing.append(key_of((*path, "state", aliases[0])))
                    continue
                settings[name] = saved.value((*path, "settings", name))
                self._states.pop(index, None)
                if saved.has(place := (*path, "state", name)):
                    is_exact = saved.has((*place, MASTER)) and isinstance(
                        optimizer, live.PlacesState
                    )
                    destination_for = functools.partial(self._destination_for, parameter, is_exact)
                    self._states[index] = saved.rebuild(place, destination_for)
            self._groups.append(self._group(packed, settings))

    def apply(self) -> optim.Optimizer:
        if self._groups:
            state = {index: pending() for index, pending in self._states.items()}
            other = self._other()
            state |= other.get("state", {})
            self._optimizer.load_state_dict({**other, "state": state, "param_groups": self._groups})
        return self._optimizer

    def _group(self, packed: dict[str, Any], by_name: dict[str, dict[str, Any]]) -> dict[str, Any]:
        first, settings = next(iter(by_name.items()), ("", {}))
        for name, other in by_name.items():
            if differing := [k for k in settings if repr(other.get(k)) != repr(settings[k])]:
                self.mismatches.append(
                    f"{first} and {name} are in one group of {key_of(self._path)} here, but were "
                    f"saved with different {', '.join(differing)}."
                )
                break
        loaded = {k: _like(packed.get(k), v) for k, v in settings.items() if k not in _OWN_SETTINGS}
        return packed | loaded

    def _destination_for(
        self, parameter: Tensor, is_exact: bool, path: KeyPath, entry: TensorEntry
    ) -> Destination:
        # PyTorch's `load_state_dict` casts all but the count of steps to the parameter's dtype.
        is_cast = path[-1] != "step" and parameter.is_floating_point() and not is_exact
        is_cast &= isinstance(self._optimizer, live.PlacesState) or (
            type(self._optimizer).load_state_dict is optim.Optimizer.load_state_dict
        )
        return Destination(
            self._tensor_for(parameter, path, entry), parameter.dtype if is_cast else None
        )

    def _tensor_for(self, parameter: Tensor, path: KeyPath, entry: TensorEntry) -> Tensor | None:
        name, dtype = str(path[-1]), entry.torch_dtype
        if len(path) != len(self._path) + 3:  # inside a list, as in LBFGS's history
            return None
        existing = self._optimizer.state.get(parameter, {}).get(name)
        if isinstance(existing, Tensor) and not existing.is_sparse:
            if (existing.shape, existing.dtype) == (entry.shape, dtype):
                return existing
            if isinstance(existing, DTensor) and existing.shape != entry.shape:
                self.mismatches.append(
                    f"{key_of(path)} is {describe_tensor(existing.dtype, existing.shape)} here, "
                    f"but {describe_tensor(dtype, entry.shape)} in the checkpoint."
                )
        if not entry.shape or entry.shape != parameter.shape:
            return None
        if isinstance(self._optimizer, live.PlacesState):
            return self._optimizer.empty_state(parameter, name, dtype)
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)


def _like(current: Any, saved: Any) -> Any:
    """Return the saved setting, as a tensor if the current one is a tensor."""
    return current.new_tensor(saved) if isinstance(current, Tensor) else saved
