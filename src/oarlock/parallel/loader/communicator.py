"""A communicator carries the messages between the ranks of one loader."""

import itertools
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from oarlock.comm import world
from oarlock.comm.error_barrier import ErrorBarrier
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.transport import Transport
from oarlock.parallel.loader.packing import digest, packed_anyhow

_T = TypeVar("_T")
_serials = itertools.count()


class Communicator:
    def __init__(self) -> None:
        self.rank, self.size = world.get_rank(), world.get_world_size()
        self._serial = all_gather_objects(world.member_transport(None), next(_serials))[0]

    def each(self, report: Callable[[], _T]) -> list[_T]:
        """Return what `report` returns on every rank. If it raises on any, this raises on all."""
        if self.size == 1:
            return [report()]
        barrier = ErrorBarrier(transport := self._transport())
        with barrier.guarding():
            data = packed_anyhow(own := report())
        barrier.check()
        told = all_gather_objects(transport, data)
        return [own if rank == self.rank else pickle.loads(x) for rank, x in enumerate(told)]

    def gathered(self, value: _T) -> list[_T]:
        return self.each(lambda: value)

    def first(self, value: _T) -> _T:
        """Return the first rank's value."""
        sent: Any = None if self.rank else value
        return self.gathered(sent)[0]  # type: ignore[no-any-return]

    def agreed(self, make: Callable[[], _T]) -> _T:
        """Return what `make` returns on the first rank. It is sent only if another's differs."""
        if self.size == 1:
            return make()
        made: list[_T] = []

        def report() -> str:
            made.append(make())
            return digest(made[0])

        return made[0] if len(set(self.each(report))) == 1 else self.first(made[0])

    def _transport(self) -> Transport:
        if threading.current_thread() is threading.main_thread():
            return world.member_transport(None)
        # A thread that reads ahead would mix its collectives up with those of the training.
        return world.member_transport(world.group_of(range(self.size), f"loader {self._serial}"))
