"""A pipeline schedule lists each stage's actions in order. Every schedule is named here alone.

The runner executes the same schedule that the cost model simulates.
"""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias, get_args

ScheduleName: TypeAlias = Literal["FThenB", "1F1B", "ZBH1"]
DEFAULT_SCHEDULE: ScheduleName = "1F1B"
#: This schedule splits backward, and fills the pipeline's bubble with the weights' gradients.
ZERO_BUBBLE: ScheduleName = "ZBH1"
#: A search tries these. `FThenB` is never faster than the first, and needs more memory.
SEARCHED_SCHEDULES = (DEFAULT_SCHEDULE, ZERO_BUBBLE)
#: Each of Paddle's `schedule_mode`s names a schedule, and a usual number of chunks for a stage.
SCHEDULE_MODES: Mapping[str, tuple[ScheduleName, int]] = {
    **{name: (name, 1) for name in get_args(ScheduleName)},
    "VPP": (DEFAULT_SCHEDULE, 2),
    "Interleaved": (DEFAULT_SCHEDULE, 2),
    "ZBVPP": (ZERO_BUBBLE, 2),
}


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    #: If backward is split, this is the part that no other chunk waits for: the weights' gradients.
    WEIGHTS = 2


class ScheduleAction(NamedTuple):
    """An action is one phase of one micro-batch in one chunk."""

    micro_batch: int
    chunk: int
    phase: Phase

    def __str__(self) -> str:
        return f"{self.phase.name[0]}{self.micro_batch}"


class TimedAction(NamedTuple):
    start: float
    end: float
    action: ScheduleAction


class Occupancy(NamedTuple):
    """This says what else a stage holds while it runs a phase of one of its chunks."""

    #: The stage's chunks are numbered from 0 here.
    virtual_stage: int
    phase: Phase
    #: For each of its chunks in turn, so many micro-batches wait for backward, and then so many
    #: for the weights' gradients.
    waiting: tuple[int, ...]


@dataclass(frozen=True)
class PipelineSchedule:
    """Chunk `c` is on stage `c % stages`. With several chunks a stage, they are interleaved."""

    name: ScheduleName
    stages: int
    virtual_stages: int
    micro_batches: int
    trains: bool = True

    @property
    def chunks(self) -> int:
        return self.stages * self.virtual_stages

    @property
    def splits_backward(self) -> bool:
        return self.trains and self.name == ZERO_BUBBLE

    def actions(self, stage: int) -> list[ScheduleAction]:
        """Return a stage's actions: a warm-up of forwards, then pairs, then the backwards left.

        >>> print(*PipelineSchedule("1F1B", 2, 1, 3).actions(stage=0))
        F0 F1 B0 F2 B1 B2
        >>> print(*PipelineSchedule("ZBH1", 2, 1, 3).actions(stage=1))
        F0 B0 F1 B1 W0 F2 B2 W1 W2
        """
        own = range(stage, self.chunks, self.stages)

        def through(chunks: range, phase: Phase) -> list[ScheduleAction]:
            return [ScheduleAction(m, c, phase) for x in self._rounds for c in chunks for m in x]

        forwards = through(own, Phase.FORWARD)
        if not self.trains:
            return forwards
        # Each phase begins so many ticks after the first forward, and then acts once in each tick.
        lanes = [(0, forwards), (warmup := self._warmup(stage), through(own[::-1], Phase.BACKWARD))]
        if self.splits_backward:
            # A later stage ends its backwards earlier, and saves up work for that time. But a
            # micro-batch must be done with one chunk before a round brings it to the next.
            lag = min(stage, len(self._rounds[-1]) - 1)
            lanes.append((warmup + lag, through(own[::-1], Phase.WEIGHTS)))
        ticks = ((tick, x.phase, x) for start, lane in lanes for tick, x in enumerate(lane, start))
        return [action for *_, action in sorted(ticks)]

    def fullest(self, stage: int) -> Sequence[Occupancy]:
        """For each phase of each of a stage's chunks, list the moments when most else is held."""
        stages, count = self.stages, self.micro_batches
        if self.name != "FThenB" and (self.virtual_stages == 1 or count % stages == 0):
            count = min(count, (2 if self.virtual_stages == 1 else 4) * stages)  # the rest repeats
        return _fullest(replace(self, micro_batches=count), stage)

    def simulate(
        self, seconds: Callable[[ScheduleAction], float], delays: Sequence[float] | None = None
    ) -> list[list[TimedAction]]:
        """Return each stage's timeline. `delays` are for the messages into each chunk, and back."""
        delays, last = delays or [0.0] * self.chunks, self.chunks - 1
        queues = [deque(self.actions(stage)) for stage in range(self.stages)]
        timelines: list[list[TimedAction]] = [[] for _ in queues]
        arrivals: dict[tuple[int, int, Phase], float] = {
            (each, 0, Phase.FORWARD): 0.0 for each in range(self.micro_batches)
        }
        awake = deque([0])
        while awake:
            queue, timeline = queues[stage := awake.popleft()], timelines[stage]
            while queue and queue[0] in arrivals:
                each, chunk, phase = action = queue.popleft()
                start = max(arrivals.pop(action), timeline[-1].end if timeline else 0.0)
                timeline.append(TimedAction(start, end := start + seconds(action), action))
                onward = chunk - 1 if phase else chunk + 1
                if phase is Phase.BACKWARD or onward > last:
                    arrivals[each, chunk, Phase.WEIGHTS if phase else Phase.BACKWARD] = end
                if phase is not Phase.WEIGHTS and 0 <= onward <= last:
                    arrivals[each, onward, phase] = end + delays[max(chunk, onward)]
                    awake.append(onward % self.stages)
        assert not any(queues), self
        return timelines

    def in_one_order(self) -> list[ScheduleAction]:
        """Return all stages' actions in an order in which posting messages cannot deadlock."""
        timelines = self.simulate(lambda x: 2 if x.phase and not self.splits_backward else 1)
        return [each.action for each in sorted(itertools.chain(*timelines), key=_by_end)]

    def _warmup(self, stage: int) -> int:
        """Count the forward actions with which a stage warms up, before it alternates."""
        later_stages, forwards = self.stages - 1 - stage, self.virtual_stages * self.micro_batches
        if self.name == "FThenB":
            return forwards
        if self.virtual_stages == 1:
            return min(later_stages, forwards)
        return min(2 * later_stages + (self.virtual_stages - 1) * len(self._rounds[0]), forwards)

    @functools.cached_property
    def _rounds(self) -> list[range]:
        """The micro-batches go through a chunk in rounds, each enough to fill the stages."""
        count = max(self.micro_batches // self.stages, 1)
        size, larger = divmod(self.micro_batches, count)
        starts = [index * size + min(index, larger) for index in range(count + 1)]
        return list(map(range, starts, starts[1:]))


@functools.lru_cache(maxsize=2**12)
def _fullest(schedule: PipelineSchedule, stage: int) -> list[Occupancy]:
    waiting, moments = [0] * 2 * schedule.virtual_stages, defaultdict(list)
    for _, chunk, phase in schedule.actions(stage):
        own = chunk // schedule.stages
        if phase:
            waiting[2 * own + phase - 1] -= 1
        moments[own, phase].append(tuple(waiting))
        if phase < schedule.trains + schedule.splits_backward:
            waiting[2 * own + phase] += 1
    most = {kind: max(map(sum, each)) for kind, each in moments.items()}
    return [Occupancy(*k, x) for k in most for x in sorted({*moments[k]}) if sum(x) == most[k]]


def _by_end(timed: TimedAction) -> tuple[float, ScheduleAction]:
    return timed.end, timed.action
