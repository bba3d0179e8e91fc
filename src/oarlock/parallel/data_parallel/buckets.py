"""Gradients are packed into a few flat buckets, so that a few collectives reduce them all."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter

from oarlock.comm.transport import Bucket, BucketSpec, Transport
from oarlock.parallel._torch import users_of

_ALIGNMENT_BYTES = 64


class BucketSlot:
    """A slot is one parameter's place in a bucket.

    Its `.grad` is usually an alias of that memory, and is reduced where it lies. If the script
    has kept an earlier alias, or has assigned a tensor of its own, the gradient is copied in and
    out instead.
    """

    def __init__(self, bucket: int, piece: Tensor, parameter: Parameter) -> None:
        self.bucket = bucket
        # A storage of its own counts the tensors and arrays that lie in this slot alone.
        start = piece.storage_offset() * piece.itemsize
        self._storage = piece.untyped_storage()[start : start + piece.nbytes]
        # Fused optimizers need a gradient laid out as its parameter is: channels last, say.
        strides = torch.empty_like(parameter, device="meta").stride()
        #: Only aliases are handed out, as assigning to a `.grad.data` would repoint it.
        self.memory = piece.new_empty(0).set_(self._storage, 0, parameter.shape, strides)
        self._own_users = users_of(self._storage)
        self._kept: Tensor | None = None

    def is_free(self) -> bool:
        return users_of(self._storage) == self._own_users

    def holds(self, gradient: Tensor | None) -> bool:
        return _is_dense(gradient) and gradient.is_set_to(self.memory)

    def adopt(self, parameter: Parameter) -> None:
        """Move a gradient that nothing else refers to into the slot, if the slot is free."""
        if _is_dense(gradient := parameter.grad) and self.is_free():
            self.memory.copy_(gradient.detach())
            parameter.grad = self.memory.data

    def fill(self, gradient: Tensor | None) -> None:
        """Copy the gradient in before the reduction. A missing or sparse one adds zeros."""
        if self.holds(gradient):
            return
        self._kept = None if self.is_free() else self.memory.clone()
        if _is_dense(gradient):
            self.memory.copy_(gradient.detach())
        else:
            self.memory.zero_()

    def drain(self, gradient: Tensor | None) -> Tensor:
        """Return the result of the reduction, in `gradient` itself if that is dense."""
        if _is_dense(gradient):
            return gradient if self.holds(gradient) else gradient.copy_(self.memory)
        return self.memory.data if self._kept is None else self.memory.clone()

    def restore(self) -> None:
        """Put back the values that the script's own alias of the slot had."""
        if self._kept is not None:
            self.memory.copy_(self._kept)
            self._kept = None


def _is_dense(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return gradient is not None and not gradient.is_sparse


def assign_to_buckets(
    parameters: Sequence[Parameter], cap_bytes: float, last_cap_bytes: float
) -> list[list[Parameter]]:
    """Group parameters by dtype and device, in the order in which backward usually reaches them.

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
) -> tuple[list[Bucket], dict[Parameter, BucketSlot]]:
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
            slots[parameter] = BucketSlot(index, piece, parameter)
    return buckets, slots


def _aligned_numel(parameter: Parameter) -> int:
    unit = _ALIGNMENT_BYTES // parameter.element_size()
    return -(-parameter.numel() // unit) * unit
