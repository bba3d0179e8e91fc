"""What a rank regularly says of itself: to its peers, its launcher and `oarlock status`."""

import json
from dataclasses import dataclass
from typing import NamedTuple


class CallDigest(NamedTuple):
    """A rank's calls in one group so far."""

    calls: int
    #: A hash of them all in order, and a sum that is zero over the members if their sizes agree.
    rolling_hash: int
    balance: int


class PendingCall(NamedTuple):
    """A call that has not finished."""

    #: Those of its ledger, which are the same on all members.
    key: str
    title: str
    ranks: list[int]
    number: int
    call: str
    seconds: float


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    host: str
    pid: int
    #: By its own host's clock.
    time: float
    #: How it stopped taking part, if it has.
    exit_reason: str | None
    digests: dict[str, CallDigest]
    pending: list[PendingCall]
    #: Its last calls, and the frames of its main thread. Both end with the latest.
    recent: list[str]
    stack: list[str]

    def calls_in(self, key: str) -> int:
        return self.digests[key].calls if key in self.digests else 0

    def to_json(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @staticmethod
    def from_json(text: bytes) -> "Heartbeat":
        fields = json.loads(text)
        fields["digests"] = {key: CallDigest(*each) for key, each in fields["digests"].items()}
        fields["pending"] = [PendingCall(*each) for each in fields["pending"]]
        return Heartbeat(**fields)
