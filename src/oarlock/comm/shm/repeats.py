"""The C core repeats blocking calls, because Python costs more than a small collective does.

The first call of a kind goes through all of Python's checks. What it asks of the channel is then
kept as a recipe, under a key that holds its function, its settings, and each tensor's dtype and
shape. A later call with that key would pass the same checks, so the core runs the recipe on the new
addresses. It still compares the ranks' signatures, records the call, increments version counters,
and calls back into Python while a peer is late.
"""

from array import array
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from oarlock._native import shm
from oarlock.comm.calls import CallSpec
from oarlock.comm.shm.membership import Membership
from oarlock.comm.task import CommTask
from oarlock.comm.transport import Transport
from oarlock.comm.watch.flight_recorder import CallLog, CallRecord, GroupLog

Span = tuple[int, int]

# The order is that of the enum in repeater.c.
_COLLECTIVES = (
    shm.Channel.barrier,
    shm.Channel.all_reduce,
    shm.Channel.all_gather,
    shm.Channel.reduce_scatter,
    shm.Channel.exchange,
)


class ChannelCall(NamedTuple):
    """A channel's method was called with these arguments after the call's signature."""

    call: CallSpec
    collective: Callable[..., bool]
    args: tuple[Any, ...]


class Recipe(NamedTuple):
    call: CallSpec
    #: These are the bytes of a `recipe` of repeater.c.
    packed: bytes
    result: CommTask


class RepeaterParts(NamedTuple):
    """The core reads these by position."""

    channel: shm.Channel
    transport: Transport
    #: None stands for a call that cannot be repeated.
    recipes: dict[bytes, Recipe | None]
    #: This makes a call whose key is new. It is given the key, and then the call's arguments.
    learn: Callable[..., CommTask]
    tensor_type: type
    parameter_type: type
    op_type: type
    increment_versions: Callable[[Sequence[Tensor]], None]
    acquire: Callable[[], object]
    release: Callable[[], object]
    queued: Sized
    membership: Membership
    on_stall: Callable[[int], None]
    on_mismatch: Callable[[], NoReturn]
    on_failure: Callable[[BaseException], None]


def tensors_of(side: Tensor | Sequence[Tensor] | None) -> Sequence[Tensor]:
    return (side,) if isinstance(side, Tensor) else tuple(side or ())


def recipe_for(
    made: ChannelCall, outputs: Sequence[Tensor], inputs: Sequence[Tensor], result: CommTask
) -> Recipe | None:
    """Return the recipe of a call, unless it has used memory other than its arguments'."""
    reduction = [each for each in made.args if isinstance(each, int)] or [0, 0]
    sides = [[x] if isinstance(x, tuple) else x for x in made.args if not isinstance(x, int)]
    read, written = [[], [], *sides][-2:]
    places = [*_places(read, inputs), *_places(written, outputs)]
    if None in places:
        return None
    _, signature, balance = made.call
    head = _COLLECTIVES.index(made.collective), *reduction, signature, balance % 2**64
    words = [*head, len(read), len(written), *(x for place in places for x in place or ())]
    return Recipe(made.call, array("Q", words).tobytes(), result)


def _places(spans: Sequence[Span], tensors: Sequence[Tensor]) -> list[tuple[int, int, int] | None]:
    """Locate each span. A rank's span lies in that rank's tensor, if each has one."""
    places: list[tuple[int, int, int] | None] = []
    for rank, (address, nbytes) in enumerate(spans):
        index = rank if len(tensors) > 1 else 0
        if not nbytes:
            places.append((0, 0, 0))
        elif index < len(tensors):
            offset = address - tensors[index].data_ptr()
            is_inside = 0 <= offset <= tensors[index].nbytes - nbytes
            places.append((index, offset, nbytes) if is_inside else None)
        else:
            places.append(None)
    return places


class RepeatedCallLog(CallLog):
    """This log shares its count with the core, which holds the records of the repeated calls."""

    def __init__(self, key: str, title: str, ranks: Sequence[int], group_log: GroupLog) -> None:
        self.repeater = shm.Repeater()
        super().__init__(key, title, ranks, group_log)

    @property
    def calls(self) -> int:
        return self.repeater.calls

    @calls.setter
    def calls(self, count: int) -> None:
        self.repeater.calls = count

    def records(self, after: int = 0) -> list[CallRecord]:
        records = super().records()
        for number, call, start, is_running in self.repeater.recent():
            records.append(record := CallRecord(number, call, None))
            record.start, record.end = start, None if is_running else start
        return sorted((x for x in records if x.number > after), key=lambda x: x.number)

    def latest(self, count: int) -> list[CallRecord]:
        return self.records()[-count:]
