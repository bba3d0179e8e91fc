"""A checkpoint keeps the state of gradient merging: the passes so far, and their gradients' sum."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock.parallel.update.master_weights import master_dtype
from oarlock.runtime.optimizer.gradient_shards import Gradients
from oarlock.runtime.optimizer.train_step import TrainStep
from oarlock.runtime.state.model_state import ModelState

_PASSES, _GRADIENT = "merging.passes", "merging.gradients."


class MergeState:
    def __init__(
        self, train_step: TrainStep, gradients: Gradients, state: ModelState, is_saving: bool
    ) -> None:
        self._gradients = gradients
        self._train_step, self._state, self._is_saving = train_step, state, is_saving
        tensors = state.tensors()
        self._trained = {key: tensors[key] for key in state.trained(tensors)}

    def state_dict(self) -> dict[str, Any]:
        """Return the state.

        For a load it has room for every gradient, so ranks read only shards.
        """
        passes, trained = self._train_step.passes, self._trained.items()
        if not self._is_saving:
            empty = {
                key: self._state.empty_state(x, "grad", master_dtype(x.dtype)) for key, x in trained
            }
            return {"passes": passes, "gradients": empty}
        return {"passes": passes, "gradients": dict(self._gradients.merged)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._train_step.passes = min(int(saved["passes"]), self._train_step.merged - 1)
        found = saved["gradients"] if self._train_step.passes else {}
        self._gradients.merged = {
            key: self._own(found[key], parameter)
            for key, parameter in self._trained.items()
            if found.get(key) is not None
        }

    def flat(self) -> dict[str, Tensor]:
        state = self.state_dict()
        gradients = {_GRADIENT + key: each for key, each in state["gradients"].items()}
        return {_PASSES: torch.tensor(state["passes"]), **gradients}

    @staticmethod
    def split_flat(flat: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split a flat state into everything else, and the part that `load_state_dict` takes."""
        own = {key: x for key, x in flat.items() if key.startswith(_GRADIENT)}
        rest = {key: x for key, x in flat.items() if key not in own and key != _PASSES}
        gradients = {key.removeprefix(_GRADIENT): each for key, each in own.items()}
        return rest, {"passes": int(flat.get(_PASSES, 0)), "gradients": gradients}

    @staticmethod
    def _own(gradient: Any, parameter: Tensor) -> Tensor:
        """Return a copy, since the next pass is added to it in place."""
        gradient = torch.as_tensor(gradient)
        return gradient.detach().to(parameter.device, master_dtype(parameter.dtype), copy=True)  # type: ignore[no-any-return]
