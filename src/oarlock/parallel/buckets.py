"""Gradients packed into a few flat tensors, so that a few collectives reduce them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import Parameter

from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.task import Task
from oarlock.comm.transport import BucketSpec, Transport

AllReduce: TypeAlias = Callable[[ReduceOp, bool], Task]

_ALIGNMENT_BYTES = 64
_NOTHING = torch.empty(0, device="cpu")


@dataclass
class Slot:
    """Where one parameter's gradient is while its bucket is reduced."""

    bucket: int
    view: Tensor

    def take(self, parameter: Parameter) -> None:
        """Moves the gradient here and leaves `.grad` a view. A missing or sparse one adds zeros."""
        gradient = parameter.grad
        if gradient is self.view:
            return
        if gradient is None or gradient.is_sparse:
            self.view.zero_()
        else:
            self.view.copy_(gradient.detach())
            parameter.grad = self.view

    def release(self) -> None:
        """The reduction is over."""


class _LoneSlot(Slot):
    """A gradient that has a collective to itself gains nothing by moving, and stays where it is."""

    def take(self, parameter: Parameter) -> None:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse:
            gradient = torch.zeros_like(parameter)
        self.view = gradient

    def all_reduce(self, transport: Transport, op: ReduceOp, sync: bool) -> Task:
        return transport.all_reduce(self.view, op, sync)

    def release(self) -> None:
        self.view = _NOTHING  # or `zero_grad` could not free it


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
        if parameter.nbytes > cap_bytes / 2:
            groups.append([parameter])
            continue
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
) -> tuple[list[AllReduce], dict[Parameter, Slot]]:
    """How to reduce each group, and each parameter's slot. Every member must call this."""
    specs = [
        BucketSpec(sum(map(_aligned_numel, group)), group[0].dtype, group[0].device)
        for group in groups
        if len(group) > 1
    ]
    buckets = iter(transport.allocate_buckets(specs))
    all_reduces: list[AllReduce] = []
    slots: dict[Parameter, Slot] = {}
    for index, group in enumerate(groups):
        if len(group) == 1:
            lone = slots[group[0]] = _LoneSlot(index, _NOTHING)
            all_reduces.append(partial(lone.all_reduce, transport))
            continue
        bucket = next(buckets)
        all_reduces.append(bucket.all_reduce)
        pieces = bucket.tensor.split([_aligned_numel(parameter) for parameter in group])
        for parameter, piece in zip(group, pieces, strict=True):
            # Fused optimizers need a gradient laid out as its parameter is: channels last, say.
            strides = torch.empty_like(parameter, device="meta").stride()
            # `.data` gives each view a version of its own, and lets `zero_grad` detach it.
            slots[parameter] = Slot(index, piece.as_strided(parameter.shape, strides).data)
    return all_reduces, slots


def _aligned_numel(parameter: Parameter) -> int:
    unit = _ALIGNMENT_BYTES // parameter.element_size()
    return -(-parameter.numel() // unit) * unit
