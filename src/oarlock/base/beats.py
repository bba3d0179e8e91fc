"""What a rank regularly says of itself: to its peers, its launcher and `oarlock status`."""

import json
from dataclasses import dataclass
from typing import NamedTuple


class Tally(NamedTuple):
    """A rank's calls in one group so far."""

    calls: int
    #: A hash of them all in order, and a sum that is zero over the members if their sizes agree.
    chain: int
    balance: int


class Wait(NamedTuple):
    """A call that has not finished."""

    #: Those of its ledger, which are the same on all members.
    key: str
    title: str
    ranks: list[int]
    number: int
    call: str
    seconds: float


@dataclass(frozen=True)
class Beat:
    rank: int
    host: str
    pid: int
    #: By its own host's clock.
    time: float
    #: How it stopped taking part, if it has.
    farewell: str | None
    tallies: dict[str, Tally]
    waits: list[Wait]
    #: Its last calls, and the frames of its main thread. Both end with the latest.
    recent: list[str]
    stack: list[str]

    def calls_in(self, key: str) -> int:
        return self.tallies[key].calls if key in self.tallies else 0

    def to_json(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @staticmethod
    def from_json(text: bytes) -> "Beat":
        fields = json.loads(text)
        fields["tallies"] = {key: Tally(*each) for key, each in fields["tallies"].items()}
        fields["waits"] = [Wait(*each) for each in fields["waits"]]
        return Beat(**fields)
