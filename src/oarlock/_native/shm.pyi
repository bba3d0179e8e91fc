from collections.abc import Callable
from mmap import mmap
from typing import Any, TypeAlias

Span: TypeAlias = tuple[int, int]
"""A span is an address and a length in bytes."""

OnStall: TypeAlias = Callable[[int], None]
"""A wait calls this about every 50 ms, with a count from 0. It raises to end the wait."""

MAX_RANKS: int
SLOT_BYTES: int
ENVELOPE_BYTES: int

def segment_bytes(size: int, /) -> int: ...
def select_kernels(portable: bool, /) -> str: ...
def mark_background_thread() -> None:
    """Make the calling thread sleep instead of spinning whenever it has to wait."""

class Channel:
    """A channel is one rank's view of a group's shared memory; see collectives.h and ring.h.

    A collective returns False if the ranks' call signatures disagree. One thread at a time may be
    in a collective, and one in the ring buffers.
    """

    def __new__(cls, segment: mmap, rank: int, size: int, spin: bool, /) -> Channel: ...
    def barrier(self, on_stall: OnStall, signature: int, balance: int, /) -> bool: ...
    def all_gather(
        self, on_stall: OnStall, signature: int, balance: int, mine: Span, theirs: list[Span], /
    ) -> bool: ...
    def exchange(
        self,
        on_stall: OnStall,
        signature: int,
        balance: int,
        sends: list[Span],
        receives: list[Span],
        /,
    ) -> bool: ...
    def reduce_scatter(
        self,
        on_stall: OnStall,
        signature: int,
        balance: int,
        element_type: int,
        op: int,
        inputs: list[Span],
        output: Span,
        /,
    ) -> bool: ...
    def all_reduce(
        self,
        on_stall: OnStall,
        signature: int,
        balance: int,
        element_type: int,
        op: int,
        data: Span,
        /,
    ) -> bool: ...
    def all_reduce_mapped(
        self,
        on_stall: OnStall,
        signature: int,
        balance: int,
        element_type: int,
        op: int,
        copies: list[Span],
        /,
    ) -> bool: ...
    def is_late(self, rank: int, /) -> bool:
        """Return whether `rank` has yet to publish the round that this rank is in."""

    def write(self, peer: int, envelope: bytes, payload: Span, /) -> int: ...
    def read(self, peer: int, into: Span, /) -> int: ...
    def read_envelope(self, peer: int, /) -> bytes | None: ...
    def mail_count(self) -> int: ...
    def await_mail(self, seen: int, /) -> bool:
        """Wait up to 50 ms for `mail_count()` to differ from `seen`, and return whether it does."""

    def wake(self) -> None:
        """Interrupt `await_mail` in this rank's other threads."""

class Repeater:
    """A repeater runs the recipes of blocking calls; see comm/shm/repeats.py."""

    #: This counts the group's collectives, whether or not they were repeated.
    calls: int
    #: This is the `CallSpec` of the collective under way. It reads None once it is deleted.
    current: Any

    def set_parts(self, parts: tuple[Any, ...] | None, /) -> None:
        """Take the `RepeaterParts`, or drop them. The garbage collector cannot see them."""

    def call(
        self, function: Callable[..., Any], sync: bool, output: Any, input: Any, /, *settings: Any
    ) -> Any:
        """Do what `Transport.call` does."""

    def recent(self) -> list[tuple[int, Any, float, bool]]:
        """Return each of the last repeated calls: its number, spec, start, and whether it runs."""
