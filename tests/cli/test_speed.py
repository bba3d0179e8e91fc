"""`oarlock status` names a rank only if most of the others wait for it."""

import pytest

from oarlock.cli import speed


def verdict(waits, step=9):
    stats = [{"step": step, "step_seconds": 2.0, "waiting_seconds": each} for each in waits]
    return [*speed.stragglers({**dict(enumerate(stats)), len(stats): {}})]


@pytest.mark.parametrize(
    ("waits", "named"),
    [
        ([1.0, 0.1], "rank 1, waiting for 5% of a step, where the others wait for 50%."),
        ([0.1, 1.0, 1.1, 0.2, 1.0], "ranks 0, 3, waiting for 10% of a step"),
    ],
)
def test_the_ranks_that_wait_least_are_named(waits, named):
    assert verdict(waits)[0].startswith(f"Straggler: {named}")


def test_none_is_named_without_cause():
    assert verdict([]) == verdict([0.1]) == []
    assert verdict([1.0, 1.1, 0.9]) == []  # a slow network holds all of them up
    assert verdict([0.1, 1.0, 0.1]) == []  # one is idle, as a pipeline's smallest stage is
    assert verdict([0.1, 1.0, 1.0], step=1) == []  # the first rank has planned
