"""Averages gradients during backward, leaving each rank only its rows of them.

Reductions add up. So a rank that is asked for gradients which it has yet to compute gives zeros,
and asks again when it has them; and any number of backward passes may come before a step.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from oarlock.base.errors import UsageError
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.transport import Transport
from oarlock.parallel.draws import DRAWS
from oarlock.parallel.sync import GradientSync, weakly
from oarlock.parallel.zero import rows
from oarlock.parallel.zero.agenda import Milestone, agenda_of
from oarlock.parallel.zero.sharding import Sharding
from oarlock.tensor.dtensors import piece_of, wrap


class Batch:
    """Parameters whose gradients are reduced together."""

    def __init__(
        self, parameters: Sequence[Parameter], transport: Transport, totals: dict[Tensor, Tensor]
    ) -> None:
        self.parameters = parameters
        #: This rank's whole gradients that have not been reduced yet.
        self.pending: dict[Tensor, Tensor] = {}
        self._transport = transport
        self._totals = totals
        self._agenda = agenda_of(transport)
        self._number = self._agenda.add(self._reduce)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        if isinstance(gradient, DTensor):
            raise UsageError(
                "A distributed weight was mixed with this rank's own activations. Outside a "
                "module's forward, use unshard_dtensor on it, or list its layer in exclude_layer."
            )
        gradient = gradient.detach().to_dense() if gradient.is_sparse else gradient.detach()
        earlier = self.pending.get(parameter)
        self.pending[parameter] = gradient if earlier is None else earlier + gradient

    def is_full(self) -> bool:
        return len(self.pending) >= sum(each.requires_grad for each in self.parameters)

    def flush(self) -> None:
        if self.pending:
            self._agenda.carry_out(self._number)

    def _reduce(self, _asked: bool) -> None:
        trainable = [each for each in self.parameters if each.requires_grad]
        wholes = [
            self.pending[each]
            if each in self.pending
            else torch.zeros(each.shape, dtype=each.dtype, device=each.device)
            for each in trainable
        ]
        self.pending.clear()
        for parameter, piece in zip(
            trainable, rows.reduce_scatter(self._transport, wholes), strict=True
        ):
            _accumulate(self._totals, parameter, piece)


def _accumulate(totals: dict[Tensor, Tensor], parameter: Tensor, piece: Tensor) -> None:
    totals[parameter] = totals[parameter].add_(piece) if parameter in totals else piece


class GradientScatterer(GradientSync):
    """Between backward passes each `.grad` is a distributed tensor, cut by rows."""

    def __init__(self, sharding: Sharding) -> None:
        super().__init__(sharding.mesh.process_ids)
        self._sharding = sharding
        self._batches: list[Batch] = []
        self._batch_of: dict[Tensor, Batch] = {}
        self._totals: dict[Tensor, Tensor] = {}
        self._used: set[Tensor] = set()
        self._had_gradient: set[Tensor] = set()
        self._gathers = False

    def add_batch(self, parameters: Sequence[Parameter]) -> Batch:
        """A distributed parameter's gradient comes through `receive`, a whole one's by itself."""
        batch = Batch(parameters, self._sharding.transport, self._totals)
        self._batches.append(batch)
        for parameter in parameters:
            self._batch_of[parameter] = batch
            if isinstance(parameter, DTensor):
                self._gathers = True
                self._watched.add(parameter)
            elif parameter.is_floating_point() or parameter.is_complex():
                self._watch(parameter, weakly(self.begin), weakly(self._on_gradient))
        return batch

    def receive(self, batch: Batch, gradients: Mapping[Parameter, Tensor]) -> None:
        self.begin()
        for parameter, gradient in gradients.items():
            self._used.add(parameter)
            batch.add(parameter, gradient)
        batch.flush()

    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            batch = self._batch_of[parameter]
            self._used.add(parameter)
            batch.add(parameter, parameter.grad)
            parameter.grad = None
            if batch.is_full():
                batch.flush()

    @torch.no_grad()
    def _prepare(self) -> None:
        """Takes over what `.grad` holds, or autograd would add whole gradients to pieces."""
        for parameter in self._batch_of:
            if (gradient := parameter.grad) is not None:
                piece = piece_of(gradient, self._sharding.layout(parameter))
                _accumulate(self._totals, parameter, piece)
                self._had_gradient.add(parameter)
                parameter.grad = None

    @torch.no_grad()
    def _conclude(self) -> bool:
        try:
            # A term of the loss that is computed on distributed parameters, as a penalty may be,
            # has put its gradient straight into `.grad`.
            self._prepare()
            averages = self._is_full_backward or bool(self._used)
            for batch in self._batches:
                batch.flush()
            if averages or self._gathers:
                agenda_of(self._sharding.transport).reach(Milestone.BACKWARD)
            for parameter in self._averaged() if averages else self._had_gradient:
                layout = self._sharding.layout(parameter)
                parameter.grad = wrap(self._totals[parameter], layout, parameter.shape)
            return averages
        finally:
            self._abandon()

    def _averaged(self) -> list[Tensor]:
        """The parameters that any rank has a gradient for, once averaged over the replicas."""
        sharding = self._sharding
        flags = [each in self._used or each in self._had_gradient for each in self._batch_of]
        table = torch.tensor([*flags, DRAWS.count], device=sharding.transport.home)
        for transport in filter(None, (sharding.transport, sharding.replicas)):
            transport.all_reduce(table, ReduceOp.MAX, sync=True)
        *flags, most_draws = table.tolist()
        DRAWS.catch_up(most_draws)
        used = [each for each, flag in zip(self._batch_of, flags, strict=True) if flag]
        if sharding.replicas is not None:
            for parameter in used:
                if parameter not in self._totals:
                    self._totals[parameter] = torch.zeros_like(
                        piece_of(parameter, sharding.layout(parameter))
                    )
            # What earlier passes left is equal on all replicas, and survives a second average.
            tasks = [
                sharding.replicas.all_reduce(self._totals[p], ReduceOp.AVG, False) for p in used
            ]
            for task in tasks:
                task.wait()
        return used

    def _abandon(self) -> None:
        self._totals.clear()
        self._used.clear()
        self._had_gradient.clear()
        for batch in self._batches:
            batch.pending.clear()
