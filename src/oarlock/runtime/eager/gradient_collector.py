"""The collector takes each gradient from autograd, and reduces it to where it is updated."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.base.profiling import profiled
from oarlock.runtime._torch import (
    backward,
    below_dispatch,
    has_post_accumulate_hooks,
    is_sole_owner,
)
from oarlock.runtime.eager.interpreter import Interpreter
from oarlock.runtime.eager.kernels import KernelCache
from oarlock.runtime.state.gradient_placeholder import gradient_of
from oarlock.spmd import collectives
from oarlock.spmd.passes.precision import sum_dtype
from oarlock.spmd.placement import Placements
from oarlock.spmd.resharder import Resharder, ReshardStep


class _Pending(NamedTuple):
    key: str
    local: Tensor
    path: Sequence[ReshardStep]
    digest: int


@contextlib.contextmanager
def without_gradients(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Set each `.grad` to None for the block, and restore it afterwards.

    It yields the earlier gradients that a hook would expect to find added to the new ones.
    """
    before = {key: each.grad for key, each in tensors.items()}
    hooked = {key: gradient_of(x) for key, x in tensors.items() if has_post_accumulate_hooks(x)}
    try:
        for each in tensors.values():
            each.grad = None
        yield {key: each for key, each in hooked.items() if each is not None}
    finally:
        for key, each in tensors.items():
            each.grad = before[key]


class GradientCollector:
    def __init__(
        self,
        interpreter: Interpreter,
        kernels: KernelCache,
        resharder: Resharder,
        updated: Mapping[str, Placements],
        is_foreign: Callable[[str], bool],
        bucket_bytes: int,
        reduce_dtype: torch.dtype,
    ) -> None:
        """`updated` has the placements of the parameters that are trained."""
        self._interpreter, self._kernels, self._resharder = interpreter, kernels, resharder
        self._updated, self._is_foreign, self._bucket_bytes = updated, is_foreign, bucket_bytes
        self._reduce_dtype = reduce_dtype
        self._bucket: list[_Pending] = []
        self._large: list[_Pending] = []
        self._open_bytes = 0
        #: This holds this rank's shard of each gradient, in memory of its own.
        self.reduced: dict[str, Tensor] = {}
        self.digest = 0

    def run_backward(
        self,
        loss: Tensor,
        weight: float,
        trainable: Mapping[str, Tensor],
        earlier: Mapping[str, Tensor],
    ) -> None:
        """Run backward. The user's hooks come first, and see each gradient as in one process."""
        for each in trainable.values():
            if each.grad is not None and weight != 1:  # the model has called `backward` itself
                each.grad.mul_(weight)
        for key, gradient in earlier.items():
            own = trainable[key].grad
            trainable[key].grad = gradient.clone() if own is None else own + gradient
        with profiled("backward"), contextlib.ExitStack() as hooks:
            for key, each in trainable.items():
                take = functools.partial(self._take, key)
                hooks.enter_context(each.register_post_accumulate_grad_hook(take))
            backward(loss, torch.full((), weight, dtype=loss.dtype, device=loss.device))
        for key, each in trainable.items():
            self._take(key, each)
        with below_dispatch():
            self._reduce(self._large)
            self._reduce(self._bucket)

    def _take(self, key: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None or key not in self._updated:
            return
        with below_dispatch():
            if gradient.is_sparse and self._updated[key] != self._kernels.whole:
                gradient = gradient.to_dense()
            value = self._interpreter.value_of(gradient)
            path = self._kernels.path(value.spec, self._updated[key])
            dtype = sum_dtype(gradient.dtype, self._reduce_dtype)
            pending = _Pending(key, value.local.detach().to(dtype), path, value.digest)
            # Only now has autograd let go of the large one before, which can be summed in place.
            self._reduce(self._large)
            # Ranks must close buckets alike, so this is the size of the whole.
            nbytes = gradient.numel() * dtype.itemsize
            if nbytes >= collectives.UNBUCKETED_FRACTION * self._bucket_bytes:
                self._large.append(pending)
                return
            self._bucket.append(pending)
            self._open_bytes += nbytes
            if self._open_bytes >= self._bucket_bytes:
                self._reduce(self._bucket)
                self._open_bytes = 0

    def _reduce(self, bucket: list[_Pending]) -> None:
        """Reduce the bucket's gradients together, and empty it."""
        if not bucket:
            return
        keys, terms, paths, digests = zip(*bucket, strict=True)
        bucket.clear()
        self.digest = hash((self.digest, *digests))
        # A hook may have kept one, or another parameter may have the same gradient.
        is_own = all(each.is_sparse or is_sole_owner(each) for each in terms)
        reduced = self._resharder.reshard_together(terms, paths, self.digest, is_own)
        for key, path, local in zip(keys, paths, reduced, strict=True):
            is_new = path[-1].move.collective if path else is_own
            if self._is_foreign(key):
                local = local.new_empty(0)
            elif local.is_sparse:
                local = local.coalesce()
            elif not is_new:
                local = local.clone(memory_format=torch.contiguous_format)
            # Reentrant checkpointing gives a shared weight its gradient in several parts.
            self.reduced[key] = self.reduced[key] + local if key in self.reduced else local
