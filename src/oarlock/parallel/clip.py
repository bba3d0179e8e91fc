"""Gradient clipping that counts each element once, however the gradients are laid out."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError, NotFiniteError
from oarlock.comm import world
from oarlock.parallel.optimizer import is_accumulating
from oarlock.tensor._torch import local_of
from oarlock.tensor.api import whole_value
from oarlock.tensor.dtensors import laid_out, layout_of, simplified
from oarlock.tensor.move import transport_over


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and returns that norm.

    It takes plain parameters, distributed ones on any meshes, and those of any ZeRO level. Every
    rank of those meshes must call it, and gets the same plain number. Any other rank gets NaN.
    """
    norm_type = float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ArgumentError(f"max_norm and norm_type must be positive: {max_norm}, {norm_type}.")
    listed = [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters)
    if any(hasattr(each, "_is_retired") for each in listed):
        raise ArgumentError(
            "These parameters are from before sharding. Ask the model for them anew."
        )
    gradients = [_settled_gradient(each) for each in listed if each.grad is not None]
    if not gradients:
        return torch.tensor(0.0)
    norm = _joint_norm(gradients, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise NotFiniteError(f"The gradients' norm is {norm.item()}, so they cannot be clipped.")
    if any(map(is_accumulating, listed)):  # only the finished sum is to be clipped
        return norm
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not norm.is_cpu or factor != 1:  # looking at it would make a GPU wait
        for gradient in gradients:
            local = gradient if gradient.is_sparse else local_of(gradient)
            local.mul_(factor.to(local.device))
    return norm


def retire(parameter: Tensor) -> None:
    """Frees a parameter that has been replaced. Clipping it would silently clip nothing."""
    parameter.data, parameter.grad = parameter.new_empty(0), None
    parameter._is_retired = True  # type: ignore[attr-defined]


def _settled_gradient(parameter: Tensor) -> Tensor:
    """Reduces a gradient that is still partial: the norm of a sum is not made of its terms'."""
    gradient = parameter.grad
    assert gradient is not None
    if isinstance(gradient, DTensor):
        layout = layout_of(gradient)
        if layout.partial_axes or simplified(gradient) is not gradient:
            distributed = isinstance(parameter, DTensor)
            gradient = (
                laid_out(gradient, layout_of(parameter)) if distributed else whole_value(gradient)
            )
            parameter.grad = gradient
    return gradient


def _joint_norm(gradients: list[Tensor], order: float) -> Tensor:
    rank, device = world.get_rank(), gradients[0].device
    wide = torch.float64 if any(g.dtype is torch.float64 for g in gradients) else torch.float32

    def norm_of(tensors: list[Tensor]) -> Tensor:
        values = (each.coalesce().values() if each.is_sparse else each for each in tensors)
        norms = [
            torch.linalg.vector_norm(v, order, dtype=torch.promote_types(v.dtype, wide)).to(device)
            for v in values
            if v.numel()
        ]
        return torch.linalg.vector_norm(  # type: ignore[no-any-return]
            torch.stack([*norms, torch.zeros((), dtype=wide, device=device)]), order
        )

    layouts = {each: layout_of(each) for each in gradients if isinstance(each, DTensor)}
    plain = norm_of([each for each in gradients if each not in layouts])
    if not layouts:
        return plain
    meshes = {layout.mesh for layout in layouts.values()}
    if not any(rank in mesh for mesh in meshes):
        return plain.fill_(math.nan)
    own = norm_of(
        [local_of(each) for each, layout in layouts.items() if layout.is_first_copy(rank)]
    )
    transport = transport_over(*meshes)
    # Gathered, not summed: every rank then rounds alike, and a NaN survives an infinity norm.
    norms = own.new_empty(transport.size, 2)
    transport.all_gather_single(norms, torch.stack([own, plain]), sync=True)
    return torch.linalg.vector_norm(torch.cat([norms[:, 0], norms[:1, 1]]), order)  # type: ignore[no-any-return]
