"""Gradients are reduce-scattered during backward, which leaves each rank only its shard.

Reductions add up. So a rank that is asked for gradients which it has yet to compute gives zeros,
and asks again when it has them; and any number of backward passes may come before a step.
"""

import copy
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from oarlock.base._torch import ignoring_subclasses
from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.task import ChainedTask, CommTask
from oarlock.comm.transport import Transport
from oarlock.parallel import _torch
from oarlock.parallel.data_parallel.hooks import Hook, deferred_in, intercept_hooks, through
from oarlock.parallel.negotiation import Milestone, negotiator_of
from oarlock.parallel.rng.streams import DRAWS
from oarlock.parallel.sync import GradientSync, weakly
from oarlock.parallel.zero import collectives
from oarlock.parallel.zero.overlap import LateWaits, Prefetcher, charge_for
from oarlock.parallel.zero.sharding import ZeroSharding
from oarlock.tensor.dtensors import piece_of, wrap
from oarlock.tensor.gather import whole_value


class GradientBucket:
    """A bucket holds the parameters whose gradients are reduced together."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        transport: Transport,
        totals: dict[Tensor, Tensor],
        reductions: LateWaits,
    ) -> None:
        self.parameters = parameters
        #: These are the rank's whole gradients that have not been reduced yet.
        self.pending: dict[Tensor, Tensor] = {}
        self._transport = transport
        self.charge = charge_for(parameters)
        self._totals, self._reductions = totals, reductions
        self._negotiator = negotiator_of(transport)
        self._number = self._negotiator.add(self._reduce)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        if isinstance(gradient, DTensor):
            raise UsageError(
                "A distributed tensor has joined this rank's own activations. Call "
                "dist.unshard_dtensor on it first."
            )
        gradient = gradient.detach().to_dense() if gradient.is_sparse else gradient.detach()
        earlier = self.pending.get(parameter)
        self.pending[parameter] = gradient if earlier is None else earlier + gradient

    def is_full(self) -> bool:
        return len(self.pending) >= sum(each.requires_grad for each in self.parameters)

    def flush(self, *prefetches: int) -> None:
        if requests := [self._number] * bool(self.pending) + [*prefetches]:
            self._negotiator.request(*requests)

    def _reduce(self, _asked: bool) -> None:
        self._reductions.run(self.charge, self._start)

    def _start(self, sync: bool) -> CommTask:
        trainable = [each for each in self.parameters if each.requires_grad]
        wholes = [
            self.pending[each]
            if each in self.pending
            else torch.zeros(each.shape, dtype=each.dtype, device=each.device)
            for each in trainable
        ]
        self.pending.clear()
        task, pieces = collectives.reduce_scatter(self._transport, wholes, sync)
        return ChainedTask(task, functools.partial(self._add_to_totals, trainable, pieces))

    def _add_to_totals(self, parameters: Sequence[Tensor], pieces: Sequence[Tensor]) -> None:
        for parameter, piece in zip(parameters, pieces, strict=True):
            _accumulate(self._totals, parameter, piece)


def _accumulate(totals: dict[Tensor, Tensor], parameter: Tensor, piece: Tensor) -> None:
    totals[parameter] = totals[parameter].add_(piece) if parameter in totals else piece


class GradientScatterer(GradientSync):
    """Between backward passes each `.grad` is a distributed tensor, sharded along dim 0.

    The script's hooks on parameters run at the end, on the whole of the pass's average gradient.
    """

    def __init__(self, sharding: ZeroSharding, buckets: Sequence[Sequence[Parameter]]) -> None:
        """`buckets` hold the parameters that stay replicated."""
        super().__init__(sharding.mesh.process_ids)
        self.sharding, self._replicated_buckets = sharding, buckets
        self.prefetcher = Prefetcher(negotiator_of(sharding.transport), sharding.overlap_bytes)
        self._reductions = LateWaits(sharding.overlap_bytes)
        self._buckets: list[GradientBucket] = []
        self._bucket_of: dict[Tensor, GradientBucket] = {}
        self._parameters: dict[int, Tensor] = {}
        self._totals: dict[Tensor, Tensor] = {}
        self._used: set[Tensor] = set()
        self._had_gradient: set[Tensor] = set()
        #: These parameters have a gradient hook on this rank, and had one on any rank in the last
        #: pass.
        self._hooked: set[Tensor] = set()
        self._hooked_anywhere: set[Tensor] = set()
        #: Earlier passes left these gradients, which must not go through the hooks again.
        self._earlier: dict[Tensor, Tensor] = {}
        self._hooked_after: set[Tensor] = set()
        self._updated: list[Tensor] = []
        self._gathers = False
        for bucket in buckets:
            self.add_bucket(bucket)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientScatterer":
        return GradientScatterer(self.sharding, copy.deepcopy(self._replicated_buckets, memo))

    def __reduce__(self) -> Any:
        raise UsageError("A sharded model cannot be pickled. Pickle what its gather_model() gives.")

    def add_bucket(self, parameters: Sequence[Parameter]) -> GradientBucket:
        """Add a bucket. A gathered parameter's gradient must be passed to `receive`."""
        bucket = GradientBucket(parameters, self.sharding.transport, self._totals, self._reductions)
        self._buckets.append(bucket)
        for parameter in parameters:
            self._bucket_of[parameter] = bucket
            self._gathers |= isinstance(parameter, DTensor)
            if parameter.is_floating_point() or parameter.is_complex():
                self._parameters[id(parameter)] = parameter
                intercept_hooks(parameter, self._on_hook, self._on_hook_after)
                self._watch(parameter, weakly(self._before_gradient), weakly(self._on_gradient))
        return bucket

    def receive(self, bucket: GradientBucket, gradients: Mapping[Parameter, Tensor]) -> None:
        self.begin()
        for parameter, gradient in gradients.items():
            self._used.add(parameter)
            bucket.add(parameter, gradient)
        bucket.flush(*self.prefetcher.next_requests())

    def _before_gradient(self, _: Tensor) -> None:
        if not self.in_progress and _torch.is_accumulating():  # Backward has bypassed the wrapper.
            self.begin()

    def _on_gradient(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        self._used.add(parameter)
        if isinstance(parameter, DTensor) and isinstance(gradient, DTensor):
            # The gradient of a term on the shards, such as a penalty, is the average already.
            return
        (bucket := self._bucket_of[parameter]).add(parameter, gradient)
        parameter.grad = None
        if bucket.is_full():
            bucket.flush()

    def _on_hook(self, parameter_id: int, hook: Hook, gradient: Tensor) -> Any:
        """`torch.autograd.grad` hands its result to the script, and so needs the hook at once."""
        if not _torch.is_accumulating():
            return hook(gradient)
        self._hooked.add(self._parameters[parameter_id])  # The hook may be new in this pass.
        return None

    def _on_hook_after(self, parameter_id: int, _hook: Hook, _parameter: Tensor) -> None:
        self._hooked_after.add(self._parameters[parameter_id])

    def _prepare(self) -> None:
        self._hooked_after = set()
        with ignoring_subclasses():
            for parameter in self._bucket_of:
                before, after = _torch.gradient_hooks(parameter)
                if len(before) > 1:  # One hook is ours.
                    self._hooked.add(parameter)
                if len(after) > 1:
                    self._hooked_after.add(parameter)
        self._take_gradients(apart=self._hooked | self._hooked_anywhere)

    @torch.no_grad()
    def _take_gradients(self, apart: Container[Tensor] = ()) -> None:
        """Take over what `.grad` holds, or autograd would add whole gradients to shards."""
        with ignoring_subclasses():
            for parameter in self._bucket_of:
                if (gradient := parameter.grad) is not None:
                    piece = piece_of(gradient, self.sharding.layout(parameter))
                    _accumulate(
                        self._earlier if parameter in apart else self._totals, parameter, piece
                    )
                    self._had_gradient.add(parameter)
                    parameter.grad = None

    @torch.no_grad()
    def _conclude(self) -> bool:
        try:
            averages = self._is_full_backward or bool(self._used)
            for bucket in self._buckets:
                bucket.flush()
            if averages or self._gathers:
                negotiator_of(self.sharding.transport).reach(Milestone.BACKWARD)
            self._reductions.wait()
            self._take_gradients()
            with_gradients = self._average() if averages else self._had_gradient
            for parameter in self._updated if averages else ():
                if parameter in self._hooked_anywhere:
                    self._pass_through_hooks(parameter)
            for parameter, piece in self._earlier.items():
                _accumulate(self._totals, parameter, piece)
            with ignoring_subclasses():
                for parameter in with_gradients:
                    parameter.grad = self._total_of(parameter)
            return averages
        finally:
            self._abandon()

    def _total_of(self, parameter: Tensor) -> DTensor:
        return wrap(self._totals[parameter], self.sharding.layout(parameter), parameter.shape)

    def _pass_through_hooks(self, parameter: Tensor) -> None:
        gradient = whole_value(self._total_of(parameter))
        hooks = deferred_in(_torch.gradient_hooks(parameter)[0])
        gradient = through(hooks, gradient)
        self._totals[parameter].copy_(piece_of(gradient, self.sharding.layout(parameter)))

    def _after_average(self) -> None:
        super()._after_average()
        with torch.no_grad():
            for parameter in filter(self._hooked_after.__contains__, self._updated):
                for hook in deferred_in(_torch.gradient_hooks(parameter)[1]):
                    hook(parameter)

    def _average(self) -> list[Tensor]:
        """Average over the replicas, and return the parameters that any rank has a gradient for."""
        sharding, kinds = self.sharding, (self._had_gradient, self._used, self._hooked)
        flags = [each in kind for kind in kinds for each in self._bucket_of]
        table = torch.tensor([*flags, *DRAWS.report()], device="cpu")
        transports = [world.on_the_host(x) for x in (sharding.transport, sharding.replicas) if x]
        for transport in transports:
            transport.all_reduce(table, ReduceOp.MAX, sync=True)
        cells = table.tolist()
        DRAWS.catch_up(cells[len(flags) :], *transports)
        on_any_rank = iter(cells)
        had_gradient, used, self._hooked_anywhere = (
            {each for each in self._bucket_of if next(on_any_rank)} for _ in kinds
        )
        self._updated = [each for each in reversed(self._bucket_of) if each in used]
        parameters = [each for each in self._bucket_of if each in used or each in had_gradient]
        for each in parameters:
            if each not in self._totals:
                self._totals[each] = torch.zeros_like(piece_of(each, sharding.layout(each)))
        if sharding.replicas is not None:
            # What earlier passes left is equal on all replicas, and survives a second average.
            totals = (self._totals[each] for each in parameters)
            for task in [sharding.replicas.all_reduce(x, ReduceOp.AVG, False) for x in totals]:
                task.wait()
        return parameters

    def _abandon(self) -> None:
        self._reductions.abandon()
        for each in (self._totals, self._earlier, self._used, self._had_gradient, self._hooked):
            each.clear()
        for bucket in self._buckets:
            bucket.pending.clear()
