"""Every schedule runs every action, ends, and holds what it says it holds."""

import itertools
from typing import get_args

import pytest

from oarlock.spmd.pipeline.schedules import Phase, PipelineSchedule, ScheduleName
from oarlock.spmd.pipeline.stages import Chunks

SHAPES = list(itertools.product(range(1, 6), range(1, 4), range(1, 14)))


@pytest.mark.parametrize("name", get_args(ScheduleName))
@pytest.mark.parametrize("trains", [True, False])
def test_each_action_runs_once_and_after_the_one_that_feeds_it(name, trains):
    for shape in SHAPES:
        schedule = PipelineSchedule(name, *shape, trains)
        order, chunks = schedule.in_one_order(), range(schedule.chunks)
        forward = [(x, Phase.FORWARD) for x in chunks]
        way = forward + [(x, Phase.BACKWARD) for x in reversed(chunks)] * trains
        for micro_batch in range(schedule.micro_batches):
            own = [x[1:] for x in order if x.micro_batch == micro_batch]
            assert [x for x in own if x[1] is not Phase.WEIGHTS] == way
            # A stage's program has its sections in one order, for every micro-batch.
            program = Chunks(schedule.stages, [*chunks], schedule.splits_backward)
            for stage in range(schedule.stages):
                sections = [x for x in own if x[0] % schedule.stages == stage]
                assert sections == program.work_of(stage, trains)
        for stage in range(schedule.stages):
            assert [x for x in order if x.chunk % schedule.stages == stage] == schedule.actions(
                stage
            )


@pytest.mark.parametrize("name", get_args(ScheduleName))
def test_the_micro_batches_in_flight(name):
    for schedule in (PipelineSchedule(name, *shape) for shape in SHAPES):
        for stage in range(schedule.stages):
            last = Phase.WEIGHTS if schedule.splits_backward else Phase.BACKWARD
            changes = (
                (x.phase is Phase.FORWARD) - (x.phase is last) for x in schedule.actions(stage)
            )
            most = max(sum(each.waiting) for each in schedule.fullest(stage))
            assert 1 + most == max(itertools.accumulate(changes))


def test_no_stage_of_a_zero_bubble_holds_more_micro_batches_than_the_first_of_1f1b():
    def fullest(name):
        stages = map(PipelineSchedule(name, 4, 1, 1000).fullest, range(4))
        return [next(x.waiting for x in each if x.phase is Phase.BACKWARD) for each in stages]

    assert fullest("1F1B") == [(3, 0), (2, 0), (1, 0), (0, 0)]
    assert fullest("ZBH1") == [(3, 0), (2, 1), (1, 2), (0, 3)]


@pytest.mark.parametrize(("name", "virtual"), [("FThenB", 1), ("1F1B", 1), ("1F1B", 3)])
def test_the_bubble_is_that_of_the_literature(name, virtual):
    timelines = PipelineSchedule(name, 4, virtual, 8).simulate(lambda x: (1 + x.phase) / virtual)
    assert timelines[0][-1].end == pytest.approx(3 * (8 + (4 - 1) / virtual))


@pytest.mark.parametrize("virtual", [1, 2])
def test_splitting_backward_leaves_a_third_of_the_bubble(virtual):
    timelines = PipelineSchedule("ZBH1", 4, virtual, 8).simulate(lambda _: 1 / virtual)
    assert max(each[-1].end for each in timelines) == pytest.approx(3 * 8 + (4 - 1) / virtual)
