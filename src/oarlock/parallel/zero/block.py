"""A block is a group of parameters that are gathered together."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from oarlock.base.errors import UsageError
from oarlock.base.words import name_ranks
from oarlock.comm.describe import describe_tensor
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.task import CommTask
from oarlock.comm.transport import Transport
from oarlock.parallel import _torch
from oarlock.parallel.negotiation import negotiator_of
from oarlock.parallel.zero import collectives
from oarlock.parallel.zero.gradients import GradientBucket, GradientScatterer
from oarlock.tensor._torch import local_of
from oarlock.tensor.bits import bits_of
from oarlock.tensor.layout import chunk

_AUTOCAST_DTYPES = torch.bfloat16, torch.float16


class WeightBlock:
    """A block gathers its parameters, and carries gradients back to their shards."""

    def __init__(
        self,
        bucket: GradientBucket,
        scatterer: GradientScatterer,
        dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype`, float32 shards are cast before they travel, and gradients cast back."""
        self.parameters, self.bucket, self.scatterer = bucket.parameters, bucket, scatterer
        self._shapes, self.dtype = [each.shape for each in self.parameters], dtype
        self._transport = scatterer.sharding.transport
        self._negotiator = negotiator_of(self._transport)
        self.gathering, self.charge = self._negotiator.add(self._gather), bucket.charge
        self._arriving: tuple[CommTask, list[Tensor]] | None = None
        self._wholes: Sequence[Tensor] = ()
        self._is_tracked = False

    @property
    def is_gathered(self) -> bool:
        return bool(self._wholes)

    def is_wanted(self) -> bool:
        return not (self._wholes or self._arriving)

    def wholes(self) -> Sequence[Tensor]:
        if not self._wholes:
            self.scatterer.prefetcher.start(self)
            while not (wholes := self._arrived()):  # Another rank's write has outdated them.
                self._negotiator.request(self.gathering)
            self._keep(wholes)
        return self._wholes

    def weights(self) -> Sequence[Tensor]:
        """Return the whole parameters, connected to autograd if gradients are enabled."""
        if torch.is_grad_enabled() and not self._is_tracked:
            self._track()
        return self.wholes()

    def drop_prefetched(self) -> None:
        self._arrived()

    def is_held(self) -> bool:
        """Return whether the script may still write to the weights."""
        return False

    def keep_changes(self) -> None:
        """Write back what forward has written to the weights, as `max_norm` does."""

    def release(self) -> None:
        self._wholes, self._is_tracked = (), False

    def _keep(self, wholes: list[Tensor]) -> None:
        self._wholes = wholes

    def _track(self) -> None:
        self._wholes, self._is_tracked = _GatherBlock.apply(self, *self.parameters), True

    def _arrived(self) -> list[Tensor]:
        if self._arriving is None:
            return []
        (task, wholes), self._arriving = self._arriving, None
        task.wait()
        return wholes

    def _start_gather(self, sync: bool) -> tuple[CommTask, list[Tensor]]:
        pieces = [local_of(each) for each in self.parameters]
        if self.dtype:
            pieces = [each.to(self.dtype) for each in pieces]
        wholes = list(map(Tensor.new_empty, pieces, self._shapes))
        return collectives.all_gather(self._transport, pieces, wholes, sync), wholes

    def _gather(self, asked: bool) -> None:
        started = self._start_gather(sync=not (asked and self.scatterer.sharding.overlap_bytes))
        if asked:
            self._arriving = started


class ParameterBlock(WeightBlock):
    """These weights are whole in their own dtype, so the script may use or change them at will."""

    def __init__(
        self, parameters: Sequence[Parameter], scatterer: GradientScatterer, is_linear: bool
    ) -> None:
        """`is_linear` says that all the parameters belong to `nn.Linear` layers."""
        super().__init__(scatterer.add_bucket(parameters), scatterer)
        self._merging = self._negotiator.add(self._merge)
        dtypes = _AUTOCAST_DTYPES if is_linear else ()
        #: These hold what autocast would make of the weights. Nothing but `F.linear` sees them.
        self.casts = {each: WeightBlock(self.bucket, scatterer, each) for each in dtypes}
        #: These copy-on-write copies of the gathered weights show any write, also by `.data`.
        self._snapshots: list[Tensor] = []
        #: This is the memory of gathered weights that has outlived their release, by index.
        self._kept_storages: list[tuple[int, weakref.ref[torch.UntypedStorage]]] = []
        self._writes = [0] * len(parameters)

    def writes_to(self, index: int) -> int:
        """Return a count that grows whenever forward has changed this weight."""
        if self._wholes and not _is_unchanged(self._wholes[index], self._snapshots[index]):
            self.keep_changes()
        return self._writes[index]

    def is_held(self) -> bool:
        """Return whether the script still has a weight or a view, through which it may write."""
        self._wholes, self._is_tracked = [each.detach() for each in self._wholes], False
        # One user is that alias, and one the storage's own object.
        return any(_torch.users_of(each.untyped_storage()) > 2 for each in self._wholes)

    def keep_changes(self) -> None:
        if not all(map(_is_unchanged, self._wholes, self._snapshots)):
            self._negotiator.request(self._merging)

    def release(self) -> None:
        gathered = [(i, weakref.ref(x.untyped_storage())) for i, x in enumerate(self._wholes)]
        super().release()
        self._snapshots = []
        self._kept_storages = [
            each for each in (*self._kept_storages, *gathered) if each[1]() is not None
        ]

    def refresh_views(self) -> None:
        """Update the views of weights that the script has kept from an earlier forward."""
        kept = [
            (i, memory)
            for i, reference in self._kept_storages
            if (memory := reference()) is not None
        ]
        for index, memory in kept:
            memory.copy_(self.wholes()[index].untyped_storage())
        if kept:
            self.release()

    def _own_shard(self, whole: Tensor) -> Tensor:
        own = chunk(range(len(whole)), self._transport.size, self._transport.rank)
        return whole.detach()[own.start : own.stop]

    def _keep(self, wholes: list[Tensor]) -> None:
        self._wholes, self._snapshots = wholes, list(map(_torch.snapshot_of, wholes))

    def _track(self) -> None:
        super()._track()
        for index, weight in enumerate(self._wholes):
            weight._gathered_as = (self, index)  # type: ignore[attr-defined]

    def _merge(self, _asked: bool) -> None:
        """Give every rank what any rank has written, even if it did not run the layer."""
        self.drop_prefetched()
        for each in self.casts.values():
            each.drop_prefetched()
            each.release()
        _, before = self._start_gather(sync=True)
        for index, (old, own) in enumerate(zip(before, self._wholes or before, strict=True)):
            if (own.shape, own.dtype) != (old.shape, old.dtype):
                raise UsageError(
                    "At level p_g_os, forward cannot change a weight's shape or dtype."
                )
            merged = _merged(old, own.detach(), self._transport)
            self._writes[index] += not torch.equal(bits_of(merged), bits_of(old))
            local_of(self.parameters[index]).copy_(self._own_shard(merged))
            own.data.copy_(merged)
        self._snapshots = list(map(_torch.snapshot_of, self._wholes))


def _is_unchanged(weight: Tensor, snapshot: Tensor) -> bool:
    if (weight.shape, weight.dtype) != (snapshot.shape, snapshot.dtype):
        return False
    # Some kernels ask for writable memory although they only read it.
    return _torch.shares_memory(weight, snapshot) or torch.equal(bits_of(weight), bits_of(snapshot))


def _merged(old: Tensor, own: Tensor, transport: Transport) -> Tensor:
    """Return each element as the ranks that have changed it have it."""
    bits = bits_of(own)
    is_unchanged = bits == bits_of(old)
    bits = bits.int() if bits.element_size() == 2 else bits  # NCCL has no int16.
    limits = torch.iinfo(bits.dtype)
    high, low = (bits.masked_fill(is_unchanged, x).contiguous() for x in (limits.min, limits.max))
    transport.all_reduce(high, ReduceOp.MAX, sync=True)
    transport.all_reduce(low, ReduceOp.MIN, sync=True)
    if (high > low).any():
        raise UsageError(
            f"In forward, {name_ranks(transport.ranks)} have written different values to the "
            f"weight {describe_tensor(old.dtype, old.shape)}. All-reduce what a rank computes from "
            "its own samples before writing it."
        )
    merged = old.clone()
    bits_of(merged).copy_(torch.where(high == low, high, bits_of(old)))
    return merged


class _GatherBlock(torch.autograd.Function):
    """Forward gathers a block's parameters, and backward hands on their gradients to be reduced.

    Autograd runs it once all that used this gathering is done, and gives None for what was unused.
    """

    @staticmethod
    def forward(ctx: Any, block: WeightBlock, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.block = block
        ctx.set_materialize_grads(False)
        weights = tuple(whole.detach() for whole in block.wholes())
        frozen = (w for w, p in zip(weights, parameters, strict=True) if not p.requires_grad)
        ctx.mark_non_differentiable(*frozen)
        return weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        block = ctx.block
        if not _torch.backward_reaches_every_leaf():
            raise UsageError(
                "At level p_g_os, parameters get gradients from a plain backward() only."
            )
        block.release()
        pairs = zip(block.parameters, gradients, strict=True)
        used = {p: g.float() if block.dtype else g for p, g in pairs if g is not None}
        block.scatterer.receive(block.bucket, used)
        return (None,) * (1 + len(gradients))
