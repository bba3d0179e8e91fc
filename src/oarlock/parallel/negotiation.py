"""Collective negotiation lets ranks need different collectives, or the same in another order.

A rank that routes to other experts, skips a layer or has no samples does not ask for the gathers
and reductions that its peers do. So before each, the ranks exchange a few numbers that say what
each requests, and then all run everything requested. A rank that needs nothing more goes on serving
until the others have come as far. When the ranks agree, this costs one tiny collective between the
hosts' CPUs, for which no GPU waits.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from enum import IntEnum

import torch

from oarlock.base.errors import CollectiveMismatchError
from oarlock.comm import world
from oarlock.comm.transport import Transport

MOST_REQUESTS = 3


class Milestone(IntEnum):
    FORWARD = 1
    LOSS = 2
    BACKWARD = 3


class Negotiator:
    """A negotiator runs each collective that any rank of its group requests."""

    def __init__(self, transport: Transport) -> None:
        self._transport = weakref.ref(transport)
        self._numbers = itertools.count(1)
        self._items: dict[int, weakref.WeakMethod[Callable[[bool], None]]] = {}
        #: On these sets of ranks, one may reach the loss while a peer's forward still needs it.
        self.losses_over: set[frozenset[int]] = set()

    def add(self, item: Callable[[bool], None]) -> int:
        """Register a collective, and return its number.

        All ranks add the same ones in the same order. Each is told whether this rank requested it.
        """
        number = next(self._numbers)
        self._items[number] = weakref.WeakMethod(item)
        return number

    def request(self, *numbers: int) -> None:
        """Have these collectives run, the most urgent first."""
        self._serve(*numbers)

    def reach(self, milestone: Milestone) -> None:
        """Serve the other ranks until they have all come this far."""
        while max(self._serve(-milestone)) > -milestone:
            pass

    @torch.no_grad()
    def _serve(self, *own: int) -> list[int]:
        """Return each rank's first request."""
        transport = self._transport()
        assert transport is not None
        row = torch.tensor([*own, *[0] * (MOST_REQUESTS - len(own))], device="cpu")
        table = row.new_empty(transport.size, MOST_REQUESTS)
        try:
            world.on_the_host(transport).all_gather_single(table, row, sync=True)
        except CollectiveMismatchError as error:
            raise CollectiveMismatchError(
                f"{error}\nAll ranks run a sharded model together. For one to run it alone, call "
                "gather_model() on all, and use the copy."
            ) from None
        columns = list(zip(*table.tolist(), strict=True))
        for number in dict.fromkeys(x for column in columns for x in sorted(column) if x > 0):
            if (item := self._items[number]() if number in self._items else None) is None:
                raise CollectiveMismatchError(
                    "Another rank runs a sharded model that this one lacks."
                )
            item(number in own)
        return list(columns[0])


_negotiators: weakref.WeakKeyDictionary[Transport, Negotiator] = weakref.WeakKeyDictionary()


def negotiator_of(transport: Transport) -> Negotiator:
    """Return the group's negotiator. All its models share one, as their passes may interleave."""
    if transport not in _negotiators:
        _negotiators[transport] = Negotiator(transport)
    return _negotiators[transport]


def serve_until_the_loss(ranks: Iterable[int]) -> None:
    """Serve the others' forward, which needs this rank's shards even if it skipped the model."""
    for transport, negotiator in list(_negotiators.items()):
        if frozenset(ranks) in negotiator.losses_over and not transport.closed:
            negotiator.reach(Milestone.LOSS)
