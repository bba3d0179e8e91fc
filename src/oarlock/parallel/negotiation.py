"""Collective negotiation lets ranks need different collectives, or the same in another order.

A rank that routes to other experts, skips a layer or has no samples does not ask for the gathers
and reductions that its peers do. So before each, the ranks exchange one number that says what each
requests, and then all run everything requested. A rank that needs nothing more goes on serving
until the others have come as far. When the ranks agree, this costs one tiny collective.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from enum import IntEnum

import torch

from oarlock.base.errors import CollectiveMismatchError
from oarlock.comm.transport import Transport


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

    def request(self, number: int) -> None:
        self._serve(number)

    def reach(self, milestone: Milestone) -> None:
        """Serve the other ranks until they have all come this far."""
        while max(self._serve(-milestone)) > -milestone:
            pass

    @torch.no_grad()
    def _serve(self, request: int) -> list[int]:
        transport = self._transport()
        assert transport is not None
        table = torch.empty(transport.size, dtype=torch.int64, device=transport.control_device)
        try:
            transport.all_gather_single(table, table.new_tensor([request]), sync=True)
        except CollectiveMismatchError as error:
            raise CollectiveMismatchError(
                f"{error}\nAll ranks run a sharded model together. For one to run it alone, call "
                "gather_model() on all, and use the copy."
            ) from None
        requests = table.tolist()
        for number in sorted({each for each in requests if each > 0}):
            if (item := self._items[number]() if number in self._items else None) is None:
                raise CollectiveMismatchError(
                    "Another rank runs a sharded model that this one lacks."
                )
            item(number == request)
        return requests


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
