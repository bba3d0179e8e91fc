"""These checks refuse a `load_state_dict` in which PyTorch would let a value overflow."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn, optim

from oarlock.base.casts import check_cast, may_overflow
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.tensor.gather import on_every_rank


def check_module_casts(module: nn.Module, state: Mapping[str, Any]) -> None:
    for name, target in itertools.chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    ):
        _check(name, state.get(name), target)


def check_optimizer_casts(optimizer: optim.Optimizer, state: Mapping[str, Any]) -> None:
    """An optimizer casts all of a parameter's state to its dtype, except the count of steps."""
    indices = (index for group in state["param_groups"] for index in group["params"])
    for index, parameter in zip(indices, parameters_of(optimizer), strict=False):
        for name, value in state["state"].get(index, {}).items():
            if name != "step" and parameter.is_floating_point():
                _check(f"state.{index}.{name}", value, parameter)


def _check(name: str, value: object, target: Tensor) -> None:
    if isinstance(value, Tensor) and may_overflow(value.dtype, target.dtype):
        check_cast(name, on_every_rank(value.detach()), target.dtype)
