"""A finalist that does not fit corrects only the estimates that are like its own."""

from dataclasses import replace
from types import SimpleNamespace

from oarlock.planner.config import DATA, TENSOR, ParallelConfig
from oarlock.planner.search.budget import MemoryBudget


def test_a_miss_lowers_the_budget_of_its_family_and_only_many_lower_that_of_all():
    budget, plain = MemoryBudget(1000), ParallelConfig((4, 1), (DATA, TENSOR), 0)

    def miss(config, estimated, needed):
        budget.note_miss(
            *(SimpleNamespace(config=config, required_bytes=x) for x in (estimated, needed))
        )

    miss(zero_3 := replace(plain, zero=3), 900, 1200)
    assert [*map(budget, (zero_3, replace(zero_3, micro_batches=2), plain))] == [700, 700, 1050]
    for width in (2, 4, 8):
        miss(replace(zero_3, mesh=(1, width)), 1000, 1001)
    assert budget(plain) == 700
