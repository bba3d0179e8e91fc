"""The ranks that save or load together. They go step by step, and fail as one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from oarlock.base import environment, errors
from oarlock.base.errors import (
    ArgumentError,
    CheckpointError,
    CollectiveMismatchError,
    OarlockError,
)
from oarlock.base.words import name_ranks
from oarlock.comm import world
from oarlock.comm.group import Group
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.store_group import StoreGroup
from oarlock.comm.watch import audit, process

_T = TypeVar("_T")


@dataclass(frozen=True)
class CheckpointBarrier:
    #: The members' ranks in the job, and this member's and the coordinator's positions among them.
    ranks: Sequence[int]
    position: int
    coordinator: int
    all_gather_object: Callable[[Any], list[Any]]

    @staticmethod
    def alone() -> "CheckpointBarrier":
        return CheckpointBarrier([world.get_rank()], 0, 0, lambda answer: [answer])

    @staticmethod
    def of(group: Group | None, coordinator_rank: int = 0) -> "CheckpointBarrier | None":
        """None, with a warning, on a rank outside the group."""
        if group is None and world.get_world_size() == 1:
            barrier = CheckpointBarrier.alone()
        elif (transport := world.transport_of(group or world.init_parallel_env())) is not None:
            barrier = CheckpointBarrier(
                transport.ranks, transport.rank, 0, functools.partial(all_gather_objects, transport)
            )
        else:
            return None
        if coordinator_rank in barrier.ranks:
            return replace(barrier, coordinator=barrier.ranks.index(coordinator_rank))
        if coordinator_rank != 0:  # the default must do for a group without rank 0
            raise ArgumentError(
                f"coordinator_rank is {coordinator_rank!r}, but the group has "
                f"{name_ranks(barrier.ranks)}."
            )
        return barrier

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_coordinator(self) -> bool:
        return self.position == self.coordinator

    def for_background(self, name: str) -> "CheckpointBarrier":
        """The same barrier for another thread: it uses no group. Answers must be JSON."""
        if self.size == 1:
            return self
        aside = StoreGroup(name, self.position, self.ranks, environment.group_timeout())
        return replace(self, all_gather_object=aside.all_gather_object)

    def run(self, doing: str, step: Callable[[], _T]) -> list[_T]:
        """Every member's result of `step`. If it raises on any, this raises on all."""
        result, failure, own_error = None, None, None
        try:
            result = step()
        except Exception as error:
            failure, own_error = _described(error), error
        results, failures = zip(*self.all_gather_object((result, failure)), strict=True)
        if not any(failures):
            return list(results)
        reasons: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, failures, strict=True):
            if each:
                reasons.setdefault(each[1], []).append(rank)
        lines = [
            reason if len(ranks) == self.size else f"On {name_ranks(ranks)}: {reason}"
            for reason, ranks in reasons.items()
        ]
        kind: type[Exception] = getattr(errors, next(filter(None, failures))[0])
        cause = own_error.__cause__ if isinstance(own_error, OarlockError) else own_error
        raise kind(f"Cannot {doing}. " + "\n".join(lines)) from cause

    def run_on_coordinator(self, doing: str, step: Callable[[], _T]) -> _T:
        """The same for a step that the coordinator takes alone."""
        results = self.run(doing, step if self.is_coordinator else lambda: None)
        return results[self.coordinator]  # type: ignore[return-value]

    def confirm_calls(self, doing: str) -> None:
        """Raises unless every call that a member has made so far, in any group, has matched.

        On Gloo and NCCL a call that the ranks made differently returns, with a wrong result.
        """
        watchdog, ledgers, members = process.watchdog(), audit.compared_logs(), set(self.ranks)

        def count() -> tuple[audit.Counts, set[int]]:
            process.raise_known_failure()
            unsure = (each for each in ledgers if watchdog and not watchdog.has_cleared(each))
            outsiders = {rank for each in unsure for rank in each.ranks} - members
            return {each.key: each.digest.calls for each in ledgers}, outsiders

        def tally() -> dict[int, audit.Digests]:
            is_to_ask = self.is_coordinator and any(outsiders)
            theirs = watchdog.ask(set().union(*outsiders), common) if watchdog and is_to_ask else {}
            return theirs | {self.ranks[self.position]: audit.digests_at(common)}

        def compare() -> None:
            if ledger := audit.differing(tallies):
                raise (watchdog and watchdog.mismatch_in(ledger)) or CollectiveMismatchError(
                    f"The ranks have made different calls in {ledger.title}."
                )

        counts, outsiders = zip(*self.run(doing, count), strict=True)
        if common := audit.common_counts(counts):
            tallies = {rank: x for some in self.run(doing, tally) for rank, x in some.items()}
            self.run(doing, compare)


def _described(error: Exception) -> tuple[str, str]:
    if type(error).__module__ == errors.__name__:
        return type(error).__name__, str(error)
    return CheckpointError.__name__, f"{type(error).__name__}: {error}"
