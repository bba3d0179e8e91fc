"""Dropout and random fills on CPUs. On a GPU, DTensor keeps the generators in step itself."""

from collections.abc import Sequence
from typing import Any

import torch

from oarlock.base.random import forked, seed_only
from oarlock.comm import world
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.mesh import coordinates_of
from oarlock.tensor.move import transport_over

aten = torch.ops.aten


_FILLS = (
    *(aten.bernoulli_.float, aten.normal_.default, aten.uniform_.default, aten.random_.default),
    *(aten.exponential_.default, aten.cauchy_.default, aten.log_normal_.default),
)
_DRAWS = (
    *(aten.rand_like.default, aten.randn_like.default, aten.bernoulli.default),
    *(aten.randint_like.default, aten.randint_like.low_dtype),
)


def _random(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Random values that differ between shards and agree between replicas, whatever the seeds.

    Each rank draws one number from its generator, so generators that were in step stay so, and
    activation checkpointing, which rewinds the generator, gets the same dropout mask again.
    """
    tensor, kwargs = args[0], dict(kwargs)
    layout, fills = dtensors.layout_of(tensor).reduced(), operator in _FILLS
    local = _torch.local_of(tensor) if fills else dtensors.piece_of(tensor, layout)
    generator = kwargs.pop("generator", None)
    seed = torch.randint(
        2**62, (), generator=generator, device=generator.device if generator else "cpu"
    )
    place = coordinates_of(layout.mesh, world.get_rank())
    if place is not None and not local.is_meta:
        transport = transport_over(layout.mesh)
        transport.broadcast(seed := seed.to(transport.home), 0, sync=True)
        shard = [
            i for i, each in zip(place, layout.placements, strict=True) if not each.is_replicate()
        ]
        with forked([local.device]):
            seed_only([local.device], hash((int(seed), *shard)) % 2**63)
            local = operator(local, *args[1:], **kwargs)
    if not fills:
        return dtensors.wrap(local.contiguous(), layout, tensor.shape)
    _torch.relabel(tensor, layout.placements)
    return tensor


HANDLERS = dict.fromkeys((*_FILLS, *_DRAWS), _random)
