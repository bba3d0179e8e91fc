"""Transports move contiguous bytes. Staging converts any tensor to that form, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from oarlock.base.errors import ArgumentTypeError
from oarlock.comm._torch import increment_versions, unwrapped


def plain(tensor: object) -> Tensor:
    """Check that `tensor` is a dense tensor with memory of its own, and return it."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(
                f"Expected a torch.Tensor, not {type(tensor).__name__}. Wrap it in torch.tensor(), "
                "or use all_gather_object or broadcast_object_list."
            )
        tensor = unwrapped(tensor)
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
        raise ArgumentTypeError(
            f"Expected a dense tensor that holds data, not one of {tensor.dtype} with layout "
            f"{tensor.layout} on {tensor.device}. Only all_reduce takes sparse tensors."
        )
    return tensor


def overwritten(tensor: object) -> Tensor:
    """Check an output like `plain`, and tell autograd that it is about to change.

    A backward pass that has saved the tensor then raises, instead of using the peers' values.
    """
    increment_versions((checked := plain(tensor),))
    return checked


def share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def joined(pieces: Sequence[Tensor]) -> Tensor | None:
    """View flat, contiguous pieces as one tensor, if they follow each other in one storage."""
    filled = [each for each in pieces if len(each)] or pieces[:1]
    storage = filled[0].untyped_storage()
    start = end = filled[0].storage_offset()
    for piece in filled:
        if piece.untyped_storage() is not storage or piece.storage_offset() != end:
            return None
        end += len(piece)
    return filled[0].as_strided((end - start,), (1,))


class Staging:
    """Staging holds contiguous buffers for one call's tensors.

    A tensor that is already suitable is its own buffer. The buffers stay alive while the call runs,
    and `finish` then copies the results to the caller's tensors.
    """

    __slots__ = ("_held", "_on_cpu", "_returns")

    def __init__(self, on_cpu: bool = True) -> None:
        self._on_cpu = on_cpu
        self._held: list[Tensor] = []
        self._returns: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor) -> Tensor:
        """Return a buffer with the tensor's values."""
        if not self._qualifies(tensor):
            resolved = tensor.detach().resolve_conj().resolve_neg()
            tensor = resolved.to(self._device_for(tensor)).contiguous()
        self._held.append(tensor)
        return tensor

    def write(self, tensor: Tensor) -> Tensor:
        """Return a buffer whose values will be copied to the tensor."""
        buffer = tensor
        if not self._qualifies(tensor):
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device_for(tensor))
            self.deliver(buffer, tensor)
        self._held.append(buffer)
        return buffer

    def write_joined(self, targets: Sequence[Tensor], sizes: list[int]) -> Tensor:
        """Return one buffer for flat results of `write`, with room of the given size for each."""
        if list(map(len, targets)) == sizes and (whole := joined(targets)) is not None:
            return whole
        buffer = targets[0].new_empty(sum(sizes))
        for room, target in zip(buffer.split_with_sizes(sizes), targets, strict=True):
            self.deliver(room[: len(target)], target)
        return buffer

    def update(self, tensor: Tensor) -> Tensor:
        """Return a buffer with the tensor's values, which will be copied back."""
        buffer = self.read(tensor)
        if buffer is not tensor:
            self.deliver(buffer, tensor)
        return buffer

    def deliver(self, source: Tensor, target: Tensor) -> None:
        """Make `finish` copy `source` to `target`, ahead of the copies requested earlier."""
        self._returns.append((source, target))

    def involves(self, tensor: Tensor) -> bool:
        """Return whether the call reads or writes the storage of `tensor`."""
        involved = (*self._held, *(target for _, target in self._returns))
        return any(share_storage(each, tensor) for each in involved)

    def finish(self) -> None:
        while self._returns:
            source, target = self._returns.pop()
            # Only this mode may write to inference tensors as well as to leaves that need grad.
            with torch.inference_mode():
                target.copy_(source)
        self._held.clear()

    def _qualifies(self, tensor: Tensor) -> bool:
        return (
            tensor.is_contiguous()
            and (tensor.is_cpu or not self._on_cpu)
            and not (tensor.is_conj() or tensor.is_neg())
        )

    def _device_for(self, tensor: Tensor) -> torch.device:
        return torch.device("cpu") if self._on_cpu else tensor.device
