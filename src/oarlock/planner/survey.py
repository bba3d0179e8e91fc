"""The search over stages, replicas, tensor parallelism, micro-batches, ZeRO and recomputation.

Only the tensor axis and the micro-batch's size need the solver. Each pair of those is solved and
profiled once, as if for one replica, and all other choices are arithmetic on that profile.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import get_args

from oarlock.base.errors import PlanError
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.operators import CostModel
from oarlock.planner.cost.prediction import Choices, Prediction
from oarlock.planner.cost.profile import Profile, profile_of
from oarlock.planner.plans import Recompute
from oarlock.planner.stage_sharding import StageSharding
from oarlock.planner.workload import Workload, micro_batches_in
from oarlock.spmd.pipeline.schedules import ScheduleName

_WIDEST_TENSOR_AXIS, _MOST_VIRTUAL_STAGES = 16, 8
#: A plan that is less plain must be this much faster, and one this much slower is of no interest.
_WORTH_IT, _HOPELESS = 0.995, 1.25


@dataclass(frozen=True)
class Pins:
    """The choices that have been made already."""

    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    #: The rows for one replica; or else how many micro-batches there are.
    micro_batch: int | None = None
    micro_batches: int | None = None
    virtual_stages: int | None = None
    zero: int | None = None
    recompute: Recompute | None = None
    schedule: ScheduleName = "1F1B"
    least_stages: int = 1

    def count_for(self, samples: int, dp: int) -> int | None:
        """How many micro-batches they ask for. Of two sizes, the smaller holds."""
        counts = [micro_batches_in(samples, self.micro_batch * dp)] if self.micro_batch else []
        counts += [min(self.micro_batches, max(samples, 1))] if self.micro_batches else []
        return max(counts, default=None)


@dataclass
class Findings:
    """For each shape of mesh: the fastest that fits, and the one that needs the least."""

    limit: int
    #: The seconds of a plan from elsewhere.
    to_beat: float
    fastest: dict[tuple[int, ...], Prediction] = field(default_factory=dict)
    least: dict[tuple[int, ...], Prediction] = field(default_factory=dict)
    #: For each width of the tensor axis: none of its plans that may fit takes fewer seconds.
    floors: dict[int, float] = field(default_factory=dict)

    def ranked(self) -> list[Prediction]:
        """Those that fit, by time, and then the shapes that do not, by memory."""
        misfits = (each for shape, each in self.least.items() if shape not in self.fastest)
        return [
            *sorted(self.fastest.values(), key=lambda each: each.seconds),
            *sorted(misfits, key=lambda each: each.needs),
        ]

    def best_seconds(self, tp: int | None = None) -> float:
        found = (x.seconds for x in self.fastest.values() if tp in (None, x.choices.tp))
        return min(found, default=math.inf)

    def is_hopeless(self, tp: int) -> bool:
        seconds = self.best_seconds(tp)
        floor = seconds if seconds < math.inf else self.floors.get(tp, 0)
        return floor > self.best_seconds() * _HOPELESS


class Survey:
    def __init__(self, workload: Workload, hardware: Hardware, pins: Pins) -> None:
        self._workload, self._hardware, self._pins = workload, hardware, pins
        self._solved: dict[tuple[int, int], StageSharding] = {}
        self._profiles: dict[tuple[int, int, str, bool], Profile] = {}

    def run(
        self,
        limit: int,
        deadline: float = math.inf,
        to_beat: float = math.inf,
        report: Callable[[str], None] = lambda _: None,
    ) -> Findings:
        """Wider tensor axes and larger micro-batches are tried for as long as they pay."""
        findings, shapes = Findings(limit, to_beat), self._shapes()
        for tp in sorted({each[2] for each in shapes}):
            # Only multiples: 3 may be hopeless for not dividing the heads, where 4 is best.
            if any(map(findings.is_hopeless, _divisors(tp))):
                continue
            for rows, outlines in self._outlines([each for each in shapes if each[2] == tp]):
                if time.monotonic() > deadline and (findings.least or to_beat < math.inf):
                    return findings
                report(f"tensor parallel {tp}, micro-batch {rows}")
                before, floor = findings.best_seconds(tp), findings.floors.get(tp, math.inf)
                if not self._try(findings, rows, outlines):
                    break
                if (after := findings.best_seconds(tp)) == math.inf:
                    # All were ruled out by their bounds, so only those show whether size pays.
                    if findings.floors[tp] > floor * _WORTH_IT:
                        break
                    continue
                # Each doubling gains about half of what the last did, so all to come gain as much.
                cannot_win = after - (before - after) > findings.best_seconds()
                if after > before * _WORTH_IT or cannot_win:
                    break
        return findings

    def sharding_of(self, choices: Choices) -> StageSharding:
        """That of one replica."""
        return self._solve(choices.tp, self._replica_rows(choices))

    def _try(self, findings: Findings, rows: int, outlines: list[Choices]) -> bool:
        """Recomputation is tried while memory is what keeps a faster plan out."""
        any_fits, pins = False, self._pins
        can_recompute = self._workload.trains and self._workload.recomputable
        modes = (
            [pins.recompute] if pins.recompute else get_args(Recompute)[: 3 if can_recompute else 1]
        )
        for mode in modes:
            is_memory_bound = False
            for choices in (x for outline in outlines for x in self._variants(outline, mode)):
                shape = choices.stages, *choices.mesh
                guess = Prediction(self._workload, self._hardware, self._profile(choices), choices)
                rival = findings.fastest.get(shape)
                bar = min(
                    rival.seconds if rival else math.inf,
                    findings.best_seconds() * _HOPELESS,
                    findings.to_beat,
                )
                if guess.least_bytes <= findings.limit:
                    any_fits, floor = True, findings.floors.get(choices.tp, math.inf)
                    findings.floors[choices.tp] = min(floor, guess.lower_bound)
                if guess.lower_bound > bar * _WORTH_IT:
                    continue
                least = findings.least.get(shape)
                if guess.least_bytes > max(findings.limit, least.needs if least else math.inf):
                    is_memory_bound |= guess.lower_bound < findings.best_seconds()
                    continue
                found = guess.balanced(findings.limit)
                if least is None or found.needs < least.needs:
                    findings.least[shape] = found
                if found.needs > findings.limit:
                    is_memory_bound |= guess.lower_bound < findings.best_seconds()
                elif rival is None or _is_faster(found, than=rival.seconds * _WORTH_IT):
                    findings.fastest[shape] = found
            if not is_memory_bound:
                break
        return any_fits

    def _shapes(self) -> list[tuple[int, int, int]]:
        """Stages, replicas and the tensor axis."""
        size, pins, workload = self._hardware.size, self._pins, self._workload
        shapes = [
            (pp, size // (pp * tp), tp)
            for tp in _divisors(size)
            for pp in _divisors(size // tp)
            if pins.pp in (None, pp)
            and pins.tp in (None, tp)
            and pins.dp in (None, size // (pp * tp))
            if pp >= pins.least_stages and (pp == 1 or workload.optimizer.is_elementwise)
        ]
        if not shapes:
            given = ", ".join(
                f"{x} {getattr(pins, x)}" for x in ("dp", "tp", "pp") if getattr(pins, x)
            )
            raise PlanError(
                f"dp x tp x pp must make {size} ranks, and with {given} it cannot. To use only "
                "part of a cluster, pin all three."
            )
        most_chunks = len(workload.all_layers(workload.layers_for(size)))
        if not (shapes := [x for x in shapes if x[0] * (pins.virtual_stages or 1) <= most_chunks]):
            raise PlanError(f"The model has {most_chunks} layer(s): too few for so many stages.")
        usual = [x for x in shapes if x[2] <= _WIDEST_TENSOR_AXIS and x[1] <= max(workload.rows, 1)]
        return usual or [min(shapes, key=lambda x: (x[1] > workload.rows, x[2]))]

    def _outlines(self, shapes: list[tuple[int, int, int]]) -> list[tuple[int, list[Choices]]]:
        """The shapes with each number of micro-batches, by the rows that a replica then has."""
        workload, pins, rows = self._workload, self._pins, max(self._workload.rows, 1)
        outlines: dict[int, list[Choices]] = {}
        for pp, dp, tp in shapes:
            if asked := pins.count_for(workload.rows, dp):
                counts = {asked}
            elif rows > 1 and workload.splits_exactly(rows):
                counts = {workload.count_for(dp * 2**x) for x in range(rows.bit_length() + 1)}
            else:
                counts = {1}
            for count in counts:
                choices = Choices(pp, (dp, tp), 0, count, schedule=pins.schedule)
                outlines.setdefault(self._replica_rows(choices), []).append(choices)
        return sorted(outlines.items())

    def _variants(self, outline: Choices, mode: Recompute) -> Iterator[Choices]:
        """The plainest first."""
        pins, workload = self._pins, self._workload
        most = len(workload.all_layers(workload.layers)) // outline.stages
        interleaves = outline.stages > 1 and outline.micro_batches >= outline.stages
        virtuals = range(1, max(min(most, _MOST_VIRTUAL_STAGES), 1) + 1) if interleaves else [1]
        levels = [0] if outline.dp == 1 else range(4) if workload.trains else [0, 3]
        for virtual, zero in itertools.product(
            [pins.virtual_stages] if pins.virtual_stages and outline.stages > 1 else virtuals,
            levels if pins.zero is None else [pins.zero],
        ):
            yield replace(outline, virtual_stages=virtual, zero=zero, recompute=mode)

    def _replica_rows(self, choices: Choices) -> int:
        """Or the next larger number that divides the batch."""
        rows = max(self._workload.rows, 1)
        least = math.ceil(rows / choices.micro_batches / choices.dp)
        return next(each for each in range(least, rows + 1) if rows % each == 0)

    def _solve(self, tp: int, rows: int) -> StageSharding:
        if (tp, rows) not in self._solved:
            count = self._workload.count_for(rows)
            given = self._workload, self._hardware, count, (1, tp)
            self._solved[tp, rows] = StageSharding.solved(*given, 0, is_tensor_parallel=True)
        return self._solved[tp, rows]

    def _profile(self, choices: Choices) -> Profile:
        layers = self._workload.layers_for(choices.stages * choices.virtual_stages)
        key = (
            choices.tp,
            self._replica_rows(choices),
            choices.recompute,
            layers is self._workload.layers,
        )
        if key not in self._profiles:
            stage = self.sharding_of(choices).recomputing(choices.recompute).with_zero(0)
            costs = CostModel(self._hardware, stage.problem)
            self._profiles[key] = profile_of(stage, costs, layers, costs.bucket_bytes)
        return self._profiles[key]


def _is_faster(prediction: Prediction, than: float) -> bool:
    return prediction.least_seconds < than and prediction.seconds < than


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
