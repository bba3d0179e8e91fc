"""The operators that DTensor lacks or gets wrong, done on each rank's piece."""

import functools

import torch

from oarlock.tensor import _torch
from oarlock.tensor.operators import joins, layers, losses, randomness, views


def teach_dtensor(device: torch.device) -> None:
    """Called when a tensor is put on a mesh, so a program that puts none there is unaffected."""
    _torch.treat_plain_tensors_as_replicated()
    _register(on_cpu=device.type == "cpu")


@functools.cache
def _register(on_cpu: bool) -> None:
    for kind in (views, joins, layers, losses):
        _torch.register_handlers(kind.HANDLERS)
    if on_cpu:
        _torch.register_handlers(randomness.HANDLERS)
