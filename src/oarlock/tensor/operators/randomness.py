"""These handlers run random operators so that replicas agree, however the ranks were seeded."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base._torch import written_arguments
from oarlock.base.random import default_generator_of, draw_seed, forked, seed_only
from oarlock.comm import world
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.gather import can_read, read, readers_of
from oarlock.tensor.mesh import ProcessMesh, coordinates_of
from oarlock.tensor.move import transport_over
from oarlock.tensor.operators.operands import distributed_in
from oarlock.tensor.operators.whole import on_whole_operands
from oarlock.tensor.scatter import shard_like

aten = torch.ops.aten

_DROPOUT = (aten.bernoulli_.float, aten.native_dropout.default)
#: These use their first operand for its shape alone.
_FILLS = {
    *(aten.bernoulli_, aten.cauchy_, aten.exponential_, aten.geometric_, aten.log_normal_),
    *(
        aten.normal_,
        aten.random_,
        aten.uniform_,
        aten.rand_like,
        aten.randint_like,
        aten.randn_like,
    ),
}


def draws(operator: Any) -> bool:
    """Return whether it is random.

    Attention has that tag for its dropout, but has its own rules.
    """
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.name()


def as_one_process(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Every rank draws the whole tensor as the first rank does, so no layout changes a value."""
    first = distributed_in(args, kwargs)[0]
    if _torch.is_traced(first):
        raise _torch.untraceable(operator)

    def whole_of(tensor: Tensor) -> Tensor:
        # A rank outside the mesh draws too, so that its generator stays in step.
        if not can_read(first) or (operator.overloadpacket in _FILLS and tensor is args[0]):
            return torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return read(tensor)

    generator = _torch.arguments_by_name(operator, args, kwargs).get("generator")
    with _as_on_first_rank(generator or default_generator_of(first.device), readers_of(first)):
        drawn = on_whole_operands(operator, args, kwargs, whole_of)
    is_like_first = isinstance(drawn, Tensor) and drawn.shape == first.shape
    is_written = bool(written_arguments(operator))
    if is_written or not is_like_first or dtensors.layout_of(first).partial_axes:
        return drawn
    shard = shard_like(drawn, first).clone(memory_format=torch.contiguous_format)
    return dtensors.wrap(shard, dtensors.layout_of(first), first.shape)


@contextlib.contextmanager
def _as_on_first_rank(generator: torch.Generator, mesh: ProcessMesh) -> Iterator[None]:
    own = firsts = generator.get_state()
    if world.get_rank() in mesh:
        transport = transport_over(mesh)
        transport.broadcast(firsts := own.to(transport.control_device, copy=True), 0, sync=True)
    generator.set_state(firsts := firsts.cpu())
    try:
        yield
    finally:
        if not torch.equal(own, firsts):
            generator.set_state(own)


def _dropout_mask(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Activations are too large to draw whole, so each shard has a seed of its own.

    Each rank draws one number from its generator, so generators that were in step stay so, and
    activation checkpointing, which rewinds the generator, gets the same mask again.
    """
    mask = args[0]
    if operator not in _DROPOUT or kwargs.get("generator"):
        return NotImplemented
    if mask.is_cuda:  # there, DTensor keeps the generators in step itself
        return _torch.by_dtensor_rule(operator, args, kwargs)
    if operator is not aten.bernoulli_.float or _torch.is_traced(mask):
        return NotImplemented
    layout, local = dtensors.layout_of(mask).reduced(), _torch.local_of(mask)
    seed = draw_seed()
    if (coordinates := coordinates_of(layout.mesh, world.get_rank())) and not local.is_meta:
        transport = transport_over(layout.mesh)
        transport.broadcast(
            firsts := torch.tensor(seed, device=transport.control_device), 0, sync=True
        )
        shard = [
            i for i, each in zip(coordinates, layout.placements, strict=True) if each.is_shard()
        ]
        with forked([local.device]):
            seed_only([local.device], hash((int(firsts), *shard)) % 2**63)
            operator(local, *args[1:])
    _torch.relabel(mask, layout.placements)
    return mask


HANDLERS = (_dropout_mask, as_one_process)
