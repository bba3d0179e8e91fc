"""An optimizer steps on a 16-bit parameter's float32 master weight, so that small updates add up.

The parameter is then its master weight, rounded. Wherever it is not, the script has written to it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim

from oarlock.base.dtypes import HALVES
from oarlock.checkpoint.master_weights import MASTER, ExactLoads
from oarlock.parallel.update import _torch
from oarlock.parallel.update.optimizers import is_accumulator, parameters_of, with_inner

#: Comparing so many elements at a time needs little memory.
_CHUNK = 2**20


def can_have_masters(optimizer: optim.Optimizer) -> bool:
    """A schedule-free optimizer cannot: its `eval` mixes its state into the 16-bit parameters."""
    return not any(callable(getattr(each, "eval", None)) for each in with_inner(optimizer))


def load_exactly(optimizer: optim.Optimizer, device: Callable[[], torch.device]) -> None:
    """Have it, and those that it wraps, load master weights and their state without rounding."""
    for each in filter(_torch.takes_load_hooks, with_inner(optimizer)):
        ExactLoads(each, device)


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def cast_state(state: dict[str, Any], parameter: Tensor, dtype: torch.dtype) -> None:
    """Cast the state that is shaped like its parameter, when that gains or loses a master."""
    for name, each in state.items():
        if is_accumulator(name, each, parameter.shape) and each.is_floating_point():
            state[name] = each.to(dtype)


def take_in_writes(master: Tensor, stored: Tensor) -> None:
    """Give a contiguous master weight the elements in which the stored one is not its rounding."""
    chunks = master.view(-1).split(_CHUNK), stored.reshape(-1).split(_CHUNK)
    for own, theirs in zip(*chunks, strict=True):
        seen = theirs.to(own.device)
        torch.where(own.to(seen.dtype) == seen, own, seen.to(own.dtype), out=own)


@contextlib.contextmanager
def as_masters(optimizer: optim.Optimizer) -> Iterator[None]:
    """Make each 16-bit parameter hold its master weight. It and its state must be whole."""
    innermost = {x: each.state for each in with_inner(optimizer) for x in parameters_of(each)}
    with contextlib.ExitStack() as stack:
        for parameter, table in innermost.items():
            if parameter.dtype in HALVES and parameter.requires_grad:
                stack.enter_context(_as_master(parameter, table))
        yield


@contextlib.contextmanager
def _as_master(parameter: Tensor, table: Any) -> Iterator[None]:
    state, stored, gradient = table.get(parameter, {}), parameter.detach(), parameter.grad
    if MASTER in state:
        take_in_writes(master := state.pop(MASTER).float().contiguous(), stored)
    else:
        master = stored.to(torch.float32, memory_format=torch.contiguous_format)
        cast_state(state, parameter, torch.float32)
    if not state:  # an optimizer may tell its first step by that
        table.pop(parameter, None)
    other = _torch.swappable_with(parameter, master)
    other.grad = None if gradient is None else gradient.float()
    _torch.swap(parameter, other)
    try:
        yield
    finally:
        _torch.swap(parameter, other)
        parameter.requires_grad_(other.requires_grad)
        parameter.grad = None if other.grad is None else other.grad.to(stored.dtype)
        stored.copy_(master := other.detach())
        table[parameter][MASTER] = master
