"""This module chooses the device that a rank trains on, and moves the model's tensors there."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor

from oarlock.base import environment
from oarlock.base.errors import ArgumentError
from oarlock.parallel.update.optimizers import with_inner


def device_for(model: nn.Module) -> torch.device:
    """Return the rank's GPU, or the CPU if there is none, unless the script has chosen a device.

    It has not chosen by leaving the model on the CPU, nor by `model.cuda()`, which means the first
    GPU on every rank until the job has been joined.
    """
    tensors = [each for each in (*model.parameters(), *model.buffers()) if not each.is_meta]
    if len(devices := {each.device for each in tensors}) > 1:
        raise ArgumentError(f"The model must be on one device, not on {sorted(map(str, devices))}.")
    device = next(iter(devices), torch.device("cpu"))
    is_sharded = any(isinstance(each, DTensor) for each in tensors)
    if is_sharded or device not in (torch.device("cpu"), torch.device("cuda", 0)):
        return device
    if torch.cuda.is_available() and (chosen := torch.cuda.current_device()):
        return torch.device("cuda", chosen)
    return environment.ParallelEnv().device


def is_movable(tensor: Tensor) -> bool:
    return not (isinstance(tensor, DTensor) or tensor.is_meta)


def move_together(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Move tensors that share memory, so that they go on sharing it."""
    moved: dict[torch.UntypedStorage, Tensor] = {}
    for each in (x for x in tensors if x.device != device and is_movable(x)):
        if (storage := each.untyped_storage()) not in moved:
            moved[storage] = each.new_empty(0, dtype=torch.uint8).set_(storage).to(device)
        place = moved[storage].untyped_storage(), each.storage_offset(), each.shape, each.stride()
        each.data = each.new_empty(0, device=device).set_(*place)


def move_optimizer_state(optimizer: optim.Optimizer, parameter: Tensor) -> None:
    """Move a parameter's state to where the parameter now is."""
    for each in with_inner(optimizer):
        state = each.state.get(parameter, {})
        # Only these two kinds of optimizer count their steps on the device.
        counts_there = any(x.get("fused") or x.get("capturable") for x in each.param_groups)
        for name, value in state.items():
            if isinstance(value, Tensor) and (name != "step" or counts_there):
                state[name] = value.to(parameter.device)
