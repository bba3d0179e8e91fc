"""This module makes backward compute a large linear layer's weight gradient in its bucket.

Otherwise each step has the kernel map and clear fresh pages for that gradient, only for it to be
copied and freed, which on a CPU costs more than reducing it. Nothing but the place of the result
changes: it travels through autograd as usual, and any case not recognised here is simply copied.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.parallel import _torch
from oarlock.parallel.autograd_graph import leaf_of, nodes_behind
from oarlock.parallel.data_parallel.buckets import BucketSlot

_SMALLEST_BYTES = 4 * 2**20


def is_worthwhile(weight: Tensor) -> bool:
    matrix = weight.dim() == 2 and weight.is_contiguous() and weight.is_floating_point()
    return matrix and weight.is_cpu and weight.nbytes >= _SMALLEST_BYTES


def redirect_matmuls(outputs: Iterable[Tensor], slots: Mapping[Any, BucketSlot]) -> None:
    """Redirect each `x @ weight` and `x @ weight.T` behind `outputs` whose weight has a slot."""
    for node in nodes_behind(outputs):
        if node.name() not in ("MmBackward0", "AddmmBackward0"):
            continue
        right, _ = node.next_functions[-1]
        if right is not None and right.name() == "TBackward0":
            right, _ = right.next_functions[0]
        if (weight := leaf_of(right)) is not None and weight in slots:
            redirection = _Redirection(weight, slots[weight])
            node.register_prehook(redirection.begin)
            node.register_hook(redirection.end)


class _Redirection(_torch.Interceptor):
    """This interceptor watches the operators of one autograd node."""

    def __init__(self, weight: Tensor, slot: BucketSlot) -> None:
        super().__init__()
        self._weight = weight
        self._slot = slot
        self._incoming: Tensor | None = None

    def begin(self, gradients: Sequence[Tensor | None]) -> None:
        (incoming,) = gradients
        # The result must be going to an empty `.grad`, and to nobody who might keep it.
        unobserved = _torch.backward_reaches_every_leaf() and not _torch.has_hooks(self._weight)
        if unobserved and self._weight.grad is None and not torch.is_grad_enabled():
            self._incoming = incoming if type(incoming) is Tensor else None
        if self._incoming is not None:
            self.start()

    def end(self, *_: Any) -> None:
        if self._incoming is not None:
            self._incoming = None
            self.stop()

    def intercept(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten.mm.default and self._is_weight_gradient(*args):
            return torch.mm(*args, out=self._slot.memory.data)
        return operator(*args, **kwargs)

    def _is_weight_gradient(self, left: Tensor, right: Tensor) -> bool:
        """It is `dy.T @ x` or `x.T @ dy`. The input's gradient has `dy` the other way round."""
        dy, view = self._incoming, self._slot.memory
        if dy is None or not self._slot.is_free() or not _both_plain(left, right):
            return False
        fits = (len(left), right.shape[1]) == view.shape and left.dtype is view.dtype
        has_a_direction = dy.stride(0) != dy.stride(1)
        return fits and has_a_direction and (left.is_set_to(dy.T) or right.is_set_to(dy))


def _both_plain(*operands: Tensor) -> bool:
    return all(type(each) is Tensor and each.layout is torch.strided for each in operands)
