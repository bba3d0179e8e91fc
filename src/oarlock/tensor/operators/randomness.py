"""These handlers give a random operator the same values in any layout, however ranks are seeded."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base._torch import written_arguments
from oarlock.base.random import default_generator_of, draw_seed
from oarlock.comm import world
from oarlock.graph.capture.draws import by_element, described, drawn_whole
from oarlock.graph.kernels.philox import Window
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.gather import can_read, read, readers_of
from oarlock.tensor.layout import Layout, chunk
from oarlock.tensor.mesh import ProcessMesh, coordinates_of
from oarlock.tensor.move import transport_over
from oarlock.tensor.operators.operands import distributed_in
from oarlock.tensor.operators.whole import on_whole_operands
from oarlock.tensor.planned import is_marked
from oarlock.tensor.scatter import shard_like

aten = torch.ops.aten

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


def on_shards(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Each rank draws its own elements, by their indices in the whole tensor.

    That is only for what the script has distributed. What the planner or ZeRO's subclass has
    sharded would be plain under another plan or level, and so must get a plain tensor's values.
    """
    operands = distributed_in(args, kwargs)
    if _torch.is_traced(operands[0]):
        raise _torch.untraceable(operator)
    if any(is_marked(each) or type(each) is not DTensor for each in operands):
        return NotImplemented
    if operator is aten.bernoulli_.float:  # Dropout of a partial sum needs no partial mask.
        _torch.relabel(args[0], dtensors.layout_of(args[0]).reduced().placements)
    draw = functools.partial(_draw, readers_of(operands[0]))
    return by_element(operator, _torch.arguments_by_name(operator, args, kwargs), draw)


def _draw(readers: ProcessMesh, kernel: Any, like: Tensor, /, **parameters: Any) -> Tensor:
    """The seed is the next number of the first rank's generator, which checkpointing rewinds.

    Every rank takes one number, so generators that were in step stay so.
    """
    seed = draw_seed()
    if world.get_rank() in readers and not like.is_meta:
        transport = transport_over(readers)
        firsts = torch.tensor(seed, device=transport.control_device)
        transport.broadcast(firsts, 0, sync=True)
        seed = int(firsts)
    if not isinstance(like, DTensor):
        return drawn_whole(kernel, like, (seed, 0), **parameters)
    layout, local = dtensors.layout_of(like).reduced(), _torch.local_of(like)
    if (windows := _windows(layout, like.shape)) is not None:
        local = kernel(**described(local), **parameters, seed=seed, draw=0, windows=windows)
    elif local.numel():
        local = shard_like(kernel(**described(like), **parameters, seed=seed, draw=0), like)
    return dtensors.wrap(local, layout, like.shape)


def _windows(layout: Layout, shape: Sequence[int]) -> list[Window] | None:
    """Return where this rank's shard lies, or None outside the mesh and for unequal groups."""
    if (coordinates := coordinates_of(layout.mesh, world.get_rank())) is None:
        return None
    held, windows = [*shape], []
    for each, ranks, index in zip(layout.placements, layout.mesh.shape, coordinates, strict=True):
        if groups := _torch.groups_of(each):
            dim = each.dim  # type: ignore[attr-defined]
            if held[dim] % groups:
                return None
            size, inner = held[dim] // groups, math.prod(held[dim + 1 :])
            own = chunk(range(size), ranks, index)
            windows.append(Window(size * inner, own.start * inner, len(own) * inner))
            held[dim] = groups * len(own)
    return windows


def as_one_process(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Every rank draws the whole tensor, with PyTorch's generator as the first rank has it."""
    first = distributed_in(args, kwargs)[0]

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
