"""The programs that have been captured, which of them holds for a call, and capturing new ones."""

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CaptureError, UnfitCallError
from oarlock.base.garbage import without_garbage_collection
from oarlock.comm import world
from oarlock.comm.pickles import everyones
from oarlock.graph.guards import Guards
from oarlock.graph.sizes import Sizes, is_symbolic, symbolic_in
from oarlock.program.capture import SideEffectError
from oarlock.runtime._torch import attention_backends
from oarlock.runtime.call import Call, Mode, Shapes
from oarlock.runtime.captured.compiler import (
    Executable,
    capture_on_all_ranks,
    compiled,
    gradient_hook_in,
    refusal,
)
from oarlock.runtime.captured.policy import CapturePolicy, Miss
from oarlock.runtime.captured.shapes import ShapeHistory, sizes_in
from oarlock.runtime.input_spec import StatedSizes
from oarlock.runtime.planning import Batch
from oarlock.runtime.plans import Plans
from oarlock.runtime.state import ModelState
from oarlock.runtime.task import Task
from oarlock.spmd.micro_batches import MixedRowsError
from oarlock.tensor import dtensors

_MOST_PROGRAMS = 16


class Ready(NamedTuple):
    """A program that holds for a call."""

    #: The same on all ranks for the same program.
    number: int
    executable: Executable
    sizes: Sizes
    constants: Mapping[str, Tensor]


@dataclass(eq=False)
class _Entry:
    number: int
    kind: Hashable
    shapes: Shapes
    guards: Guards
    executable: Executable


class _Vote(IntEnum):
    EAGER = 0
    CAPTURE = 1
    INSIST = 2


class Programs:
    def __init__(
        self, task: Task, state: ModelState, plans: Plans, stated: StatedSizes | None
    ) -> None:
        #: By mode: the program that last held, and why the step runs eagerly, if it always must.
        self.latest: dict[Mode, Executable] = {}
        self.obstacles: dict[Mode, str] = {}
        self._task, self._state, self._plans, self._stated = task, state, plans, stated
        self._full_graph = task.strategy.full_graph
        #: The most recently used comes first.
        self._entries: list[_Entry] = []
        self._numbers, self._moves = itertools.count(1), plans.moves
        self._policies = defaultdict[Mode, CapturePolicy](CapturePolicy)
        self._histories = defaultdict[Mode, ShapeHistory](ShapeHistory)
        self._guards: dict[Mode, Guards] = {}
        self._tried: set[Mode] = set()
        self._is_too_large = self._has_warned = False

    def find(self, call: Call) -> Ready | None:
        """As this rank sees it. It takes no communication."""
        self._policies[call.mode].steps += 1
        self._is_too_large = False
        self._forget_moved()
        if not self._entries or call.obstacle:
            return None
        kind, shapes = self._kind_of(call), call.shapes
        for entry in self._entries:
            if entry.kind == kind and (ready := self._ready(entry, shapes)):
                self._entries.remove(entry)
                self._entries.insert(0, entry)
                self.latest[call.mode] = entry.executable
                return ready
        return None

    def after_miss(self, call: Call, may_move_state: bool) -> Ready | None:
        """Every rank calls it, if any has found no program. With None the step runs eagerly."""
        self._task.check(call)
        # Until there is a plan, a capture is worth having even if it cannot be run.
        own = call.obstacle or (self._plans.is_final and gradient_hook_in(self._state, call))
        if obstacle := next(
            filter(None, everyones(job := world.member_transport(None), own)), None
        ):
            self._give_up(call.mode, refusal(obstacle))
            return None
        miss = self._miss(call)
        self._histories[call.mode].note(call.shapes)
        votes = everyones(job, self._vote(call, miss))
        if _Vote.INSIST not in votes and (_Vote.EAGER in votes or not may_move_state):
            return None
        try:
            ready = self._capture(call, self._largest(call))
            # A program for the largest sizes need not hold for these.
            return ready or self._capture(call, call.shapes)
        except CaptureError as error:
            is_passing = isinstance(error, SideEffectError | UnfitCallError)
            self._policies[call.mode].has_failed(miss.kind, is_for_good=not is_passing)
            self._give_up(call.mode, error)
            return None

    def _ready(self, entry: _Entry, shapes: Shapes) -> Ready | None:
        captured, planned = entry.executable.captured, entry.executable.planned
        if (sizes := sizes_in(shapes, entry.shapes)) is None or not captured.holds_at(sizes):
            return None
        if (replaced := entry.guards.replacements()) is None:
            return None
        if (sizes := planned.within(self._plans.planner.limit, sizes)) is None:
            self._is_too_large = True
            return None
        if not planned.leaves_no_rank_empty(sizes):
            return None
        constants = {key: replaced.get(id(x), x) for key, x in captured.constants.items()}
        return Ready(entry.number, entry.executable, sizes, constants)

    def _vote(self, call: Call, miss: Miss) -> _Vote:
        mode, policy = call.mode, self._policies[call.mode]
        if self._full_graph is False:  # a capture then only informs the plan
            is_needed = self._plans.planner.solves and not self._plans.is_final
            return _Vote(is_needed and mode not in self._tried)
        wants = policy.wants_capture(miss, self._is_memory_tight(call))
        if policy.never_settles and mode not in self.obstacles:
            self._report_changing_value(mode)
        return _Vote.INSIST if self._full_graph or self._is_too_large else _Vote(wants)

    def _is_memory_tight(self, call: Call) -> bool:
        """Whether an eager step, which has no micro-batches and frees less, might not fit."""
        if (current := self._plans.current) is None or not current.workload.batch_elements:
            return False
        growth = max(
            sum(each.numel() for each in call.tensors) / current.workload.batch_elements, 1
        )
        needs = 2 * current.plan.peak_bytes * growth**2  # attention's scores grow as the square
        return bool(current.plan.pipeline) or needs > self._plans.planner.limit

    def _largest(self, call: Call) -> Shapes:
        """The shapes to plan for."""
        if self._stated is None or call.mode in self._tried:
            return call.shapes
        largest, other = self._stated.shapes_like(call)
        self._histories[call.mode].note(other)
        self._histories[call.mode].note(largest)
        return largest

    @without_garbage_collection()
    def _capture(self, call: Call, shapes: Shapes) -> Ready | None:
        """With symbols for the sizes that vary, unless the step takes only fixed ones."""
        self._tried.add(call.mode)
        policy, pattern = self._policies[call.mode], self._histories[call.mode].generalised(shapes)
        if not (policy.generalises and is_symbolic(pattern)):
            return self._compile(call, shapes)
        with contextlib.suppress(CaptureError, MixedRowsError):
            return self._compile(call, pattern)
        ready = self._compile(call, shapes)
        policy.generalises = False
        return ready

    def _compile(self, call: Call, shapes: Shapes) -> Ready | None:
        mode, captured = call.mode, capture_on_all_ranks(self._task, self._state, call, shapes)
        runs_eagerly = bool(captured.side_effect) or self._full_graph is False
        if runs_eagerly:
            if not (self._full_graph or self._plans.is_final or is_symbolic(shapes)):
                self._plans.for_program(captured.program, mode, _layouts(call), {}, runs_eagerly)
            self._guards[mode] = Guards(captured.reachable)
            raise refusal(captured.side_effect)
        sizes = {repr(each): int(each) for each in symbolic_in(shapes)}
        planned = self._plans.for_program(captured.program, mode, _layouts(call), sizes, False)
        self._forget_moved()
        # Only now, for the plan may have replaced the model's tensors.
        self._guards[mode] = guards = Guards(captured.reachable)
        executable = self.latest[mode] = compiled(self._task, captured, planned, len(shapes))
        entry = _Entry(next(self._numbers), self._kind_of(call), shapes, guards, executable)
        self._entries = [entry, *self._entries[: _MOST_PROGRAMS - 1]]
        self._policies[mode].has_captured(self._miss(call))
        self.obstacles.pop(mode, None)
        return self._ready(entry, call.shapes)

    def _give_up(self, mode: Mode, error: CaptureError) -> None:
        if self._full_graph:
            raise error
        # A side effect need not keep the step from being planned, but a branch on data does.
        if self._plans.planner.wants_pipeline and not (
            self._plans.is_final or isinstance(error, SideEffectError)
        ):
            error.add_note("A pipeline needs a captured step. Without one, the step runs eagerly.")
            raise error
        if self._full_graph is None:
            self.obstacles[mode] = str(error)

    def _report_changing_value(self, mode: Mode) -> None:
        name = mode in self._guards and self._guards[mode].changed()
        what = f"{name!r}, which the step reads," if name else "An argument that is not a tensor"
        advice = f"{what} changes at every step. A program could read it if it were a tensor."
        if not self._full_graph:
            self.obstacles[mode] = advice
        elif not self._has_warned:
            self._has_warned = True
            warnings.warn(f"Each step is captured again, which is slow. {advice}", stacklevel=1)

    def _miss(self, call: Call) -> Miss:
        guards = self._guards.get(call.mode)
        return Miss(self._kind_of(call), call.shapes, guards.observed() if guards else ())

    def _kind_of(self, call: Call) -> Hashable:
        """All that a program depends on, but for sizes and what its guards watch."""
        state, device = self._state, self._task.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return (
            call.structure,
            tuple([(each.dim(), each.dtype) for each in call.tensors]),
            tuple(_layouts(call)),
            state.trained(state.tensors()) if call.mode == "train" else (),
            (autocast, torch.get_default_dtype(), attention_backends()),
        )

    def _forget_moved(self) -> None:
        if self._moves != self._plans.moves:
            self._moves, self._entries = self._plans.moves, []
            self.latest.clear()


def _layouts(call: Call) -> Batch:
    return [dtensors.layout_of(x) if isinstance(x, DTensor) else None for x in call.tensors]
