"""A pipeline schedule lists each stage's actions in order.

The runner executes the same schedule that the cost model simulates.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

ScheduleName: TypeAlias = Literal["FThenB", "1F1B"]


class ScheduleAction(NamedTuple):
    """An action is the forward or the backward of one micro-batch through one chunk."""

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
        """Return a stage's actions: a warm-up of forwards, then pairs, then the backwards left.

        >>> actions = PipelineSchedule("1F1B", 2, 1, 3).actions(stage=0)
        >>> " ".join("FB"[each.is_backward] + str(each.micro_batch) for each in actions)
        'F0 F1 B0 F2 B1 B2'
        """
        own, rounds = range(stage, self.chunks, self.stages), self._rounds
        forwards = [
            ScheduleAction(each, chunk, False) for x in rounds for chunk in own for each in x
        ]
        if not self.trains:
            return forwards
        backwards = [
            ScheduleAction(each, chunk, True) for x in rounds for chunk in own[::-1] for each in x
        ]
        warmup = self._warmup(stage)
        steady = [x for pair in zip(forwards[warmup:], backwards, strict=False) for x in pair]
        return forwards[:warmup] + steady + backwards[len(steady) // 2 :]

    def in_flight(self, stage: int) -> list[int]:
        """Count the micro-batches that each of a stage's chunks holds when backward begins."""
        counts, left = [0] * self.virtual_stages, self._warmup(stage) + 1 if self.trains else 1
        for each, own in itertools.product(self._rounds, range(self.virtual_stages)):
            counts[own] += min(len(each), left)
            if (left := left - len(each)) <= 0:
                break
        return counts

    def simulate(
        self, seconds: Callable[[ScheduleAction], float], delays: Sequence[float] | None = None
    ) -> list[list[TimedAction]]:
        """Return each stage's timeline. `delays` are for the messages into each chunk, and back."""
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
        """Return all stages' actions in an order in which posting messages cannot deadlock."""
        timelines = self.simulate(lambda action: 1 + action.is_backward)
        return [each.action for each in sorted(itertools.chain(*timelines), key=_by_end)]

    def _warmup(self, stage: int) -> int:
        """Count the forward actions with which a stage warms up, before it alternates."""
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
