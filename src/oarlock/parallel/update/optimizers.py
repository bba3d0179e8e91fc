"""These functions tell what can be known of an optimizer without running it."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, optim

_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
)
_ELEMENTWISE_STEPS = {inspect.unwrap(each.step) for each in _ELEMENTWISE}
_MUON_STEP = inspect.unwrap(optim.Muon.step)
#: A release of PyTorch that gives Muon any other setting has changed its step.
_MUON_SETTINGS = {
    *("lr", "weight_decay", "momentum", "nesterov", "adjust_lr_fn", "differentiable"),
    *("ns_coefficients", "ns_steps", "eps"),
}
#: For a parameter without dims, only the name tells these from state that has its shape.
_COUNTERS = ("step", "mu", "mu_product", "eta")


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Return whether its step is surely elementwise. A subclass's own `step` may do anything."""
    return _unwrapped(type(optimizer).step) in _ELEMENTWISE_STEPS


def is_muon(optimizer: optim.Optimizer) -> bool:
    """Return whether its step is surely that of `torch.optim.Muon`, which `step_muon` can take."""
    is_same_step = _unwrapped(type(optimizer).step) is _MUON_STEP
    return is_same_step and optimizer.defaults.keys() <= _MUON_SETTINGS


def steps_on_shards(optimizer: optim.Optimizer) -> bool:
    """Return whether each rank can update its own shards, with only their part of the state."""
    return is_elementwise(optimizer) or is_muon(optimizer)


@functools.cache
def _unwrapped(step: Callable[..., object]) -> object:
    return inspect.unwrap(step)


def with_inner(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """Return the optimizer and all that it wraps in its attributes, alone or in a list or dict."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            items = value.values() if isinstance(value, Mapping) else value
            for each in items if isinstance(value, Mapping | list | tuple) else [value]:
                if isinstance(each, optim.Optimizer) and each not in found:
                    found.append(each)
    return found


def parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [*itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)]


def is_accumulator(name: str, state: object, shape: torch.Size) -> bool:
    """Return whether the state has an element for each of a parameter of that shape."""
    is_dense = isinstance(state, Tensor) and not state.is_sparse
    return is_dense and state.shape == shape and name not in _COUNTERS  # type: ignore[attr-defined]


def is_shaped_like(value: object, tensor: Tensor) -> bool:
    """Return whether the value is state that can be sharded as that parameter is."""
    dense = isinstance(value, Tensor) and not value.is_sparse
    return dense and tensor.dim() > 0 and value.shape == tensor.shape  # type: ignore[attr-defined]
