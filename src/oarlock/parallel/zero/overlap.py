"""Gathers and reductions run behind computation, within a budget of bytes.

Half of the budget is for weights that are gathered ahead of their use, and half for the collectives
that are waited for late. Each rank decides for itself, since negotiation makes any request safe: a
wrong guess costs a gather, and changes no result.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from oarlock.comm.task import CommTask
from oarlock.parallel.negotiation import MOST_REQUESTS, Negotiator

#: With two, a rank need not negotiate just after it has started a reduction, and so wait for it.
_DEPTH = MOST_REQUESTS - 1
#: A collective may hold its tensors, a packed copy of them, and the backend's own copy.
_COPIES = 3


def charge_for(tensors: Iterable[Tensor]) -> int:
    """Return the most bytes that a collective holds. Gloo sums half precision as float32."""
    return _COPIES * sum(each.numel() * max(each.element_size(), 4) for each in tensors)


class LateWaits:
    """These collectives have started, and are waited for when their room is needed."""

    def __init__(self, overlap_bytes: int) -> None:
        self._limit = overlap_bytes // 2
        self._started: deque[tuple[CommTask, int]] = deque()

    def run(self, charge: int, start: Callable[[bool], CommTask]) -> None:
        """Make room for a collective, and start it. `start` is told whether it must block."""
        while self._started and (len(self._started) == _DEPTH or self._held + charge > self._limit):
            self._started.popleft()[0].wait()
        if 0 < charge <= self._limit:
            self._started.append((start(False), charge))
        else:
            start(True).wait()

    def wait(self) -> None:
        while self._started:
            self._started.popleft()[0].wait()

    def abandon(self) -> None:
        self._started.clear()

    @property
    def _held(self) -> int:
        return sum(charge for _, charge in self._started)


class Gatherable(Protocol):
    #: A rank negotiates with this number to start the gather.
    gathering: int
    charge: int

    def is_wanted(self) -> bool:
        """Return whether the weights are neither here nor on their way."""

    def drop_prefetched(self) -> None: ...


class Prefetcher:
    """A prefetcher expects a pass to use blocks in the order in which the last such pass did."""

    def __init__(self, negotiator: Negotiator, overlap_bytes: int) -> None:
        self._negotiator, self._limit = negotiator, overlap_bytes // 2
        #: These are the orders of the last forward and of the last backward.
        self._orders: dict[bool, list[Gatherable]] = {False: [], True: []}
        #: This says whether the pass under way is a backward, and is None between passes.
        self._is_backward: bool | None = None
        self._used: list[Gatherable] = []
        self._expected: deque[Gatherable] = deque()
        self._ahead: list[Gatherable] = []

    def begin_pass(self, is_backward: bool) -> None:
        if self._limit:
            self._is_backward, self._expected = is_backward, deque(self._orders[is_backward])

    def end_pass(self) -> None:
        if self._is_backward is not None and self._used:
            self._orders[self._is_backward] = self._used
        self._is_backward, self._used, self._expected = None, [], deque()
        self.drop()

    def drop(self, but: Iterable[Gatherable] = ()) -> None:
        """Forget the weights that have been gathered ahead."""
        for block in [each for each in self._ahead if each not in but]:
            self._ahead.remove(block)
            block.drop_prefetched()

    def start(self, block: Gatherable) -> None:
        """See to it that the block, which is needed now, is on its way."""
        if self._is_backward is not None:
            self._used.append(block)
            if block in self._expected:
                while self._expected.popleft() is not block:
                    pass
            if block in self._ahead:
                self._ahead.remove(block)
            self.drop(but=self._upcoming())
        if block.is_wanted():
            self._negotiator.request(block.gathering, *self.next_requests(but=block))
        elif not self._ahead and (requests := self.next_requests()):
            self._negotiator.request(*requests)

    def next_requests(self, but: Gatherable | None = None) -> list[int]:
        """Return the gathers that there is room for. The caller must request them."""
        requests = []
        for block in self._upcoming():
            if block is not but and block not in self._ahead and block.is_wanted():
                if sum(each.charge for each in (block, *self._ahead)) > self._limit:
                    break
                self._ahead.append(block)
                requests.append(block.gathering)
        return requests

    def _upcoming(self) -> list[Gatherable]:
        return list(itertools.islice(self._expected, _DEPTH))
