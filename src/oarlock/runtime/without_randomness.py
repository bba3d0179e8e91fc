"""A step can run with constants in place of random draws, so that two runs can be compared."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oarlock.base.random import forked, seed_only
from oarlock.graph import _torch
from oarlock.graph.kernels import ops

aten = torch.ops.aten

_CONSTANT_DRAWS = {"bernoulli": 1, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5}

WITHOUT_RANDOMNESS = {ops.dropout_mask: lambda keep, **others: ops.dropout_mask(keep=1, **others)}
"""This table does for our own operators what `WithoutRandomness` does for ATen's."""


class WithoutRandomness(_torch.TorchDispatchMode):
    """Under this mode draws are constant and dropout keeps all, since shards draw other values."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        if func is aten.native_dropout.default:
            values, chance, trains = args
            kept = values / (1 - chance) if trains else values.clone()
            return kept, torch.ones_like(values, dtype=torch.bool)
        with forked(devices := _devices_of(args, kwargs or {})):
            seed_only(devices, 0)
            result = func(*args, **(kwargs or {}))
        constant = _CONSTANT_DRAWS.get(func.__name__.partition(".")[0].split("_")[0])
        return result if constant is None else result.fill_(constant)


def _devices_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.device]:
    """Return the devices on which an operator may draw, with a GPU's number filled in."""
    asked = torch.empty(0, device=kwargs.get("device"))
    return [*{each.device for each in (asked, *args) if isinstance(each, Tensor)}]


def unfused_attention(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Avoid a GPU's fused attention, whose dropout `WithoutRandomness` cannot reach."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else contextlib.nullcontext()
