"""Pipeline schedules: who runs what, in which order. Executor and cost model both follow these."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

ScheduleName: TypeAlias = Literal["FThenB", "1F1B"]


class ScheduleAction(NamedTuple):
    """One pass of one micro-batch through one chunk of the model."""

    micro_batch: int
    chunk: int
    is_backward: bool


class TimedAction(NamedTuple):
    start: float
    end: float
    action: ScheduleAction


@dataclass(frozen=True)
class PipelineSchedule:
    """Chunk `c` is on stage `c % stages`. With several chunks a stage, 1F1B is interleaved."""

    name: ScheduleName
    stages: int
    virtual_stages: int
    micro_batches: int
    trains: bool = True

    @property
    def chunks(self) -> int:
        return self.stages * self.virtual_stages

    def actions(self, stage: int) -> list[ScheduleAction]:
        """
        >>> " ".join("FB"[x.is_backward] + str(x.micro_batch) for x in PipelineSchedule("1F1B", 2, 1, 3).actions(0))
        'F0 F1 B0 F2 B1 B2'
        """  # noqa: E501
        own, rounds = range(stage, self.chunks, self.stages), self._rounds
        forwards = [
            ScheduleAction(each, chunk, False) for x in rounds for chunk in own for each in x
        ]
        if not self.trains:
            return forwards
        backwards = [
            ScheduleAction(each, chunk, True) for x in rounds for chunk in own[::-1] for each in x
        ]
        ahead = self._ahead(stage)
        steady = [
            action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair
        ]
        return forwards[:ahead] + steady + backwards[len(steady) // 2 :]

    def in_flight(self, stage: int) -> list[int]:
        """For each of a stage's chunks, the micro-batches that it holds when backward begins."""
        counts, left = [0] * self.virtual_stages, self._ahead(stage) + 1 if self.trains else 1
        for each, own in itertools.product(self._rounds, range(self.virtual_stages)):
            counts[own] += min(len(each), left)
            if (left := left - len(each)) <= 0:
                break
        return counts

    def simulate(
        self, seconds: Callable[[ScheduleAction], float], delays: Sequence[float] | None = None
    ) -> list[list[TimedAction]]:
        """Each stage's timeline. `delays` are those of the messages into each chunk, and back."""
        delays, last = delays or [0.0] * self.chunks, self.chunks - 1
        queues = [deque(self.actions(stage)) for stage in range(self.stages)]
        timelines: list[list[TimedAction]] = [[] for _ in queues]
        arrivals: dict[tuple[int, int, bool], float] = {
            (each, 0, False): 0.0 for each in range(self.micro_batches)
        }
        awake = deque([0])
        while awake:
            queue, timeline = queues[stage := awake.popleft()], timelines[stage]
            while queue and queue[0] in arrivals:
                each, chunk, is_backward = action = queue.popleft()
                start = max(arrivals.pop(action), timeline[-1].end if timeline else 0.0)
                timeline.append(TimedAction(start, end := start + seconds(action), action))
                if not is_backward and chunk == last:
                    arrivals[each, chunk, True] = end
                elif (onward := chunk - 1 if is_backward else chunk + 1) >= 0:
                    arrivals[each, onward, is_backward] = end + delays[max(chunk, onward)]
                    awake.append(onward % self.stages)
        assert not any(queues), self
        return timelines

    def in_one_order(self) -> list[ScheduleAction]:
        """All stages' turns. Ranks that post messages in one order cannot block each other."""
        timelines = self.simulate(lambda action: 1 + action.is_backward)
        return [
            each.action
            for each in sorted((x for timeline in timelines for x in timeline), key=_by_end)
        ]

    def _ahead(self, stage: int) -> int:
        """The forward turns that a stage takes before it alternates."""
        later_stages = self.stages - 1 - stage
        if self.name == "FThenB":
            return self.virtual_stages * self.micro_batches
        if self.virtual_stages == 1:
            return later_stages
        return 2 * later_stages + (self.virtual_stages - 1) * len(self._rounds[0])

    @functools.cached_property
    def _rounds(self) -> list[range]:
        """The micro-batches go through a chunk in rounds, each enough to fill the stages."""
        count = max(self.micro_batches // self.stages, 1)
        size, larger = divmod(self.micro_batches, count)
        starts = [index * size + min(index, larger) for index in range(count + 1)]
        return list(map(range, starts, starts[1:]))


def _by_end(timed: TimedAction) -> tuple[float, ScheduleAction]:
    return timed.end, timed.action
