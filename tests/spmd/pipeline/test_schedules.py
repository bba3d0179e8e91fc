"""Every schedule runs every action, ends, and holds what it says it holds."""

import itertools
from typing import get_args

import pytest

from oarlock.spmd.pipeline.schedules import PipelineSchedule, ScheduleName

SHAPES = list(itertools.product(range(1, 6), range(1, 4), range(1, 14)))


@pytest.mark.parametrize("name", get_args(ScheduleName))
@pytest.mark.parametrize("trains", [True, False])
def test_each_action_runs_once_and_after_the_one_that_feeds_it(name, trains):
    for shape in SHAPES:
        schedule = PipelineSchedule(name, *shape, trains)
        order, chunks = schedule.in_one_order(), range(schedule.chunks)
        way = [(x, False) for x in chunks] + [(x, True) for x in reversed(chunks)] * trains
        for micro_batch in range(schedule.micro_batches):
            assert [x[1:] for x in order if x.micro_batch == micro_batch] == way
        for stage in range(schedule.stages):
            assert [x for x in order if x.chunk % schedule.stages == stage] == schedule.actions(
                stage
            )


@pytest.mark.parametrize("name", get_args(ScheduleName))
def test_the_micro_batches_in_flight(name):
    for schedule in (PipelineSchedule(name, *shape) for shape in SHAPES):
        for stage in range(schedule.stages):
            held = itertools.accumulate(1 - 2 * x.is_backward for x in schedule.actions(stage))
            assert sum(schedule.in_flight(stage)) == max(held)
    assert PipelineSchedule("1F1B", 4, 1, 12).in_flight(0) == [4]


@pytest.mark.parametrize(("name", "virtual"), [("FThenB", 1), ("1F1B", 1), ("1F1B", 3)])
def test_the_bubble_is_that_of_the_literature(name, virtual):
    timelines = PipelineSchedule(name, 4, virtual, 8).simulate(
        lambda x: (1 + x.is_backward) / virtual
    )
    assert timelines[0][-1].end == pytest.approx(3 * (8 + (4 - 1) / virtual))
