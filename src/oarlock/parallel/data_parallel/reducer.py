"""The reducer averages a module's gradients over a group, during backward.

Every rank makes the same collectives in the same order, whatever its own backward did: the buckets
from first to last, then one small report of what happened to each parameter. Only what the report
shows, and so all ranks know, may lead to further collectives.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from oarlock.base._torch import version_of
from oarlock.base.errors import UsageError
from oarlock.base.words import listed
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.sparse import all_reduce_sparse
from oarlock.comm.task import CommTask
from oarlock.comm.transport import Bucket, Transport
from oarlock.parallel.data_parallel import buckets, direct_write
from oarlock.parallel.data_parallel.hooks import DeferredHooks
from oarlock.parallel.data_parallel.step_guard import StepGuard
from oarlock.parallel.rng.streams import DRAWS
from oarlock.parallel.sync import GradientSync, syncs_among, weakly

_NAMES_SHOWN = 8


class _GradientReport(NamedTuple):
    """A report says what happened to one parameter on this rank or, after a MAX, on any rank."""

    dense: int
    sparse_dims: int
    #: This is one more than the rank that should have produced a gradient and did not, or 0.
    missed_by: int
    #: The parameter gained more gradient after its bucket had been sent.
    overtaken: int
    #: A hook that is not affine has changed its local gradient.
    nonlinear: int


class Reducer(GradientSync):
    """A reducer all-reduces gradients in buckets, for `DataParallel` and ZeRO's level `os`."""

    # ZeRO concludes first, as its peers may still be in backward and need its collectives.
    precedence = 1

    def __init__(
        self,
        module: nn.Module,
        transport: Transport,
        cap_bytes: float,
        last_cap_bytes: float,
        allow_unused: bool,
    ) -> None:
        super().__init__(transport.ranks)
        self.transport = transport
        self._names: dict[Parameter, str] = {}
        self._module = module
        self._copied = set(module.parameters())
        self._caps = (cap_bytes, last_cap_bytes)
        self._allow_unused = allow_unused
        self._forms: dict[Parameter, object] = {}
        self._groups: list[list[Parameter]] = []
        self._buckets: list[Bucket] = []
        self._slots: dict[Parameter, buckets.BucketSlot] = {}
        self._written_directly: dict[Parameter, buckets.BucketSlot] = {}
        self._used: set[Parameter] = set()
        self._had_gradient: set[Parameter] = set()
        self._averaged: list[Parameter] = []
        self._deferred, self._guard = DeferredHooks(self), StepGuard(self, transport)
        self._reset()
        self._follow_parameters()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        self._deferred.note_no_sync()
        try:
            yield
        finally:
            self.syncs = before

    def before_forward(self) -> None:
        super().before_forward()
        self._follow_parameters()

    def after_forward(self, outputs: object) -> Sequence[Tensor]:
        results = super().after_forward(outputs)
        if self._written_directly:
            direct_write.redirect_matmuls(results, self._written_directly)
        return results

    def sit_out(self) -> None:
        self._follow_parameters()
        super().sit_out()

    def _abandon(self) -> None:
        self._wait_for_buckets()
        self._reset()

    def _prepare(self) -> None:
        self._reset()
        self._note_gradients()
        self._deferred.start_pass(self._names)

    def _stay_local(self, gradient: object) -> None:
        if not self._stays_local:
            self._note_gradients()
            if not self.in_progress:
                self._deferred.start_pass(self._names)
        super()._stay_local(gradient)

    def _note_gradients(self) -> None:
        self._had_gradient = {each for each in self._names if each.grad is not None}

    def _reset(self) -> None:
        self._arrived: set[Parameter] = set()
        self._arrivals: Counter[int] = Counter()
        self._overtaken: set[Parameter] = set()
        self._tasks: list[CommTask] = []
        # With two modules, the ranks might fill and send their buckets in different orders.
        self._sends_early = self.transport.overlaps and syncs_among(self.ranks) == [self]

    def _follow_parameters(self) -> None:
        """Lay out the buckets, and do so again if a parameter is added, unfrozen or converted."""
        names = {
            parameter: name
            for name, parameter in self._module.named_parameters()
            if (parameter.requires_grad or parameter in self._names)
            and not getattr(parameter, "no_sync", False)
        }
        forms = {each: (each.shape, each.stride(), each.dtype, each.device) for each in names}
        if forms == self._forms:
            return
        for parameter in (each for each in names if each not in self._copied):
            # It has been added since the wrapping.
            self.transport.broadcast(parameter, 0, sync=True)
        self._copied = set(self._module.parameters())
        self._names, self._forms = names, dict(forms)
        self._guard.names = names
        embeddings = (nn.Embedding, nn.EmbeddingBag)
        sparse = {
            each.weight
            for each in self._module.modules()
            if isinstance(each, embeddings) and each.sparse
        }
        dense = [parameter for parameter in names if parameter not in sparse]
        self._groups = buckets.assign_to_buckets(dense, *self._caps)
        self._buckets, self._slots = buckets.allocate(self.transport, self._groups)
        # With overlap, a bucket could be sent while a gradient in it is still being computed.
        self._written_directly = {
            parameter: slot
            for parameter, slot in self._slots.items()
            if direct_write.is_worthwhile(parameter) and not self.transport.overlaps
        }

        self._unwatch_all()
        for parameter in names:
            self._deferred.intercept(parameter)
            before = weakly(self._before_gradient, weakref.ref(parameter))
            self._watch(
                parameter, before if self.transport.overlaps else None, weakly(self._on_gradient)
            )

    def _before_gradient(self, reference: Callable[[], Parameter], _: Tensor) -> None:
        """A weight shared between checkpointed segments gets its gradient in instalments."""
        parameter = reference()
        if (slot := self._slots.get(parameter)) and slot.bucket < len(self._tasks):
            self._tasks[slot.bucket].wait()
            self._overtaken.add(parameter)

    def _on_gradient(self, parameter: Parameter) -> None:
        if (gradient := parameter.grad) is None:
            return
        self._used.add(parameter)
        if not self.will_average:
            self._guard.note_local(parameter)
        elif not self.in_progress:
            self.begin()
        # A gradient that backward has only added to may be a view of the script's own buffer.
        is_new = not version_of(gradient) or parameter not in self._had_gradient
        if (slot := self._slots.get(parameter)) and is_new:
            slot.adopt(parameter)
        if not self.in_progress or parameter in self._arrived:
            return
        self._arrived.add(parameter)
        if slot and self._sends_early and slot.holds(parameter.grad):
            self._arrivals[slot.bucket] += 1
            while (index := len(self._tasks)) < len(self._buckets):
                if self._arrivals[index] < len(self._groups[index]):
                    break
                self._send_next_bucket()

    def _send_next_bucket(self) -> None:
        index = len(self._tasks)
        for parameter in self._groups[index]:
            self._slots[parameter].fill(parameter.grad)
        blocking = not self.transport.overlaps
        self._tasks.append(self._buckets[index].all_reduce(ReduceOp.AVG, blocking))

    def _wait_for_buckets(self) -> None:
        for task in self._tasks:
            task.wait()

    def _conclude(self) -> bool:
        owes_gradients = self._is_full_backward and any(each.requires_grad for each in self._names)
        if not (self._arrived or owes_gradients):
            return False
        self._finish(absent=self._is_excused)
        return True

    def _after_average(self) -> None:
        super()._after_average()
        self._deferred.run(self._averaged)

    @torch.no_grad()
    def _finish(self, absent: bool) -> None:
        try:
            while len(self._tasks) < len(self._buckets):
                self._send_next_bucket()
            reports = self._exchange_reports(absent)
            self._wait_for_buckets()
        finally:
            self._reset()
            self._used.clear()
        # The part that was averaged already is equal on all ranks, and survives a second average.
        overtaken = {self._slots[each].bucket for each in reports if reports[each].overtaken}
        for index in sorted(overtaken):
            self._buckets[index].all_reduce(ReduceOp.AVG, True)
        for parameter, report in reports.items():
            self._assign_average(parameter, report)
        self._averaged = [each for each, x in reports.items() if x.dense or x.sparse_dims]
        self._guard.note_averaged(self._averaged)
        self._refuse_nonlinear_hooks(reports)
        if not self._allow_unused:
            self._refuse_unused(reports)

    def _exchange_reports(self, absent: bool) -> dict[Parameter, _GradientReport]:
        rank = self.transport.ranks[self.transport.rank]
        own: list[int] = []
        for parameter in self._names:
            gradient = parameter.grad if parameter in self._used else None
            missed = gradient is None and parameter.requires_grad and not absent
            own += (
                int(gradient is not None and not gradient.is_sparse),
                gradient.sparse_dim() if gradient is not None and gradient.is_sparse else 0,
                rank + 1 if missed else 0,
                int(parameter in self._overtaken),
                int(parameter is self._deferred.nonlinear),
            )
        table = torch.tensor(
            [*own, *DRAWS.report()], dtype=torch.int32, device=self.transport.control_device
        )
        self.transport.all_reduce(table, ReduceOp.MAX, sync=True)
        cells = table.tolist()
        DRAWS.catch_up(cells[len(own) :], self.transport)
        rows = zip(*[iter(cells[: len(own)])] * len(_GradientReport._fields), strict=True)
        return dict(zip(self._names, map(_GradientReport._make, rows), strict=True))

    def _assign_average(self, parameter: Parameter, report: _GradientReport) -> None:
        """Give the parameter its average gradient, unless no rank produced one."""
        slot, own = self._slots.get(parameter), parameter.grad
        if report.dense and slot and not report.sparse_dims:
            if (average := slot.drain(own)) is not own:
                parameter.grad = average
        elif report.dense:
            total = slot.drain(own) if slot else torch.zeros_like(parameter)
            parameter.grad = total if own is None or own is total else total.add_(own)
            self.transport.all_reduce(total, ReduceOp.AVG, sync=True)
        elif report.sparse_dims:
            if own is None:
                own = _empty_sparse(parameter, report.sparse_dims)
            parameter.grad = own if own.is_sparse else own.to_sparse(report.sparse_dims)
            all_reduce_sparse(self.transport, parameter.grad, ReduceOp.AVG)
        if slot:
            slot.restore()

    def _refuse_nonlinear_hooks(self, reports: dict[Parameter, _GradientReport]) -> None:
        self._deferred.nonlinear = None
        if names := [self._names[each] for each, report in reports.items() if report.nonlinear]:
            raise UsageError(
                f"A hook on {names[0]} is not linear, so it needs the whole batch's gradient. "
                "Under no_sync(), or if that is sparse, it gets only this rank's. Leave "
                "no_sync() out, or change .grad after backward() instead."
            )

    def _refuse_unused(self, reports: dict[Parameter, _GradientReport]) -> None:
        missed = [
            f"{self._names[parameter]} (on rank {report.missed_by - 1})"
            for parameter, report in reports.items()
            if report.missed_by
        ]
        if missed:
            raise UsageError(
                f"Backward gave no gradient to {listed(missed, _NAMES_SHOWN)}. If that "
                "is intended, pass find_unused_parameters=True to DataParallel, or freeze them."
            )


def _empty_sparse(parameter: Parameter, sparse_dims: int) -> Tensor:
    indices = torch.empty(sparse_dims, 0, dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[sparse_dims:])
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
