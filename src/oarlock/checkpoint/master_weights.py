"""A 16-bit parameter may have a float32 master weight, which is part of its optimizer's state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim

#: This is its name in `optimizer.state[parameter]`.
MASTER = "master_weight"


class ExactLoads:
    """These hooks keep PyTorch from casting loaded state to its parameter's dtype and device.

    They leave alone the state of a parameter that has no master weight.
    """

    def __init__(self, optimizer: optim.Optimizer, device: Callable[[], torch.device]) -> None:
        """`device` tells where the optimizer's state is kept."""
        self._device = device
        self._loaded: dict[Tensor, dict[str, Any]] = {}
        optimizer.register_load_state_dict_pre_hook(self._set_aside)
        optimizer.register_load_state_dict_post_hook(self._put_in, prepend=True)

    def _set_aside(self, optimizer: optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        indices, parameters = (
            [each for group in groups for each in group["params"]]
            for groups in (saved["param_groups"], optimizer.param_groups)
        )
        states, self._loaded = dict(saved["state"]), {}
        for index, parameter in zip(indices, parameters, strict=False):
            if MASTER in (state := states.get(index, {})):
                self._loaded[parameter] = state
                states[index] = {k: x for k, x in state.items() if not getattr(x, "ndim", 0)}
        return {**saved, "state": states}

    def _put_in(self, optimizer: optim.Optimizer) -> None:
        loaded, self._loaded = self._loaded, {}
        for parameter, saved in loaded.items():
            state = optimizer.state[parameter]
            for name, value in saved.items():
                if isinstance(value, Tensor) and name != "step":
                    state[name] = value.detach().to(self._device())
                else:
                    state.setdefault(name, value)
