"""Gradients packed into a few flat tensors, so that a few collectives reduce them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from oarlock.comm.transport import Bucket, BucketSpec, Transport

_ALIGNMENT_BYTES = 64


@dataclass
class Slot:
    """Where one parameter's gradient lives."""

    bucket: int
    view: Tensor
    #: Backward has written a gradient here, which may still be on its way to `.grad`.
    lent: bool = False

    def take(self, parameter: Parameter) -> None:
        """Moves the gradient here and leaves `.grad` a view. A missing or sparse one adds zeros."""
        gradient, self.lent = parameter.grad, False
        if gradient is self.view:
            return
        if gradient is None or gradient.is_sparse:
            self.view.zero_()
        else:
            if not gradient.is_set_to(self.view):
                self.view.copy_(gradient.detach())
            parameter.grad = self.view


def assign_to_buckets(
    parameters: Sequence[Parameter], cap_bytes: float, last_cap_bytes: float
) -> list[list[Parameter]]:
    """Groups of one dtype and device, in the order in which backward usually completes them.

    The first parameters' gradients come last, when no computing is left to hide their reduction
    behind, so their bucket has a cap of its own.
    """
    groups: list[list[Parameter]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Parameter], float]] = {}
    for parameter in parameters:
        kind = (parameter.dtype, parameter.device)
        group, room = filling.get(kind, ([], 0))
        if not group or parameter.nbytes > room:
            group, room = [], cap_bytes if groups else last_cap_bytes
            groups.append(group)
        group.append(parameter)
        filling[kind] = (group, room - parameter.nbytes)
    return groups[::-1]


def allocate(
    transport: Transport, groups: Sequence[Sequence[Parameter]]
) -> tuple[list[Bucket], dict[Parameter, Slot]]:
    sizes = [[_aligned_numel(parameter) for parameter in group] for group in groups]
    buckets = transport.allocate_buckets(
        [
            BucketSpec(sum(numels), group[0].dtype, group[0].device)
            for group, numels in zip(groups, sizes, strict=True)
        ]
    )
    slots = {}
    for index, bucket in enumerate(buckets):
        for parameter, piece in zip(groups[index], bucket.tensor.split(sizes[index]), strict=True):
            # Fused optimizers need a gradient laid out as its parameter is: channels last, say.
            strides = torch.empty_like(parameter, device="meta").stride()
            # `.data` gives each view a version of its own, and lets `zero_grad` detach it.
            slots[parameter] = Slot(index, piece.as_strided(parameter.shape, strides).data)
    return buckets, slots


def _aligned_numel(parameter: Parameter) -> int:
    unit = _ALIGNMENT_BYTES // parameter.element_size()
    return -(-parameter.numel() // unit) * unit
