"""A `BoxPSDataset`'s pass, during which the rows that it needs are on this worker's device."""

from collections.abc import Mapping

from torch import Tensor

from oarlock.base.environment import ParallelEnv
from oarlock.sparse.access import OF_THE_JOB
from oarlock.sparse.ids import distinct


def begin(ids_by_slot: Mapping[str, Tensor]) -> None:
    """A dataset cannot know which table reads which slot, so each lends those ids that it has."""
    loans = [each.lend(ParallelEnv().device) for each in list(OF_THE_JOB)]
    for ids in ids_by_slot.values():
        ids, _ = distinct(ids)
        for loan in loans:
            loan.borrow(ids)


def end() -> None:
    for each in list(OF_THE_JOB):
        each.end_loan()
