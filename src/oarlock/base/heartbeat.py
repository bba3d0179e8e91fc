"""Each rank regularly posts a heartbeat for its peers, its launcher and `oarlock status`."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple


class CallDigest(NamedTuple):
    """A digest summarizes the calls that a rank has made in one group so far."""

    calls: int
    #: The hash covers all calls in order. The members' balances sum to zero if their sizes agree.
    rolling_hash: int
    balance: int


class PendingCall(NamedTuple):
    """This record describes a call that has not finished."""

    #: The key, title and ranks identify the call's log, and are the same on all members.
    key: str
    title: str
    ranks: list[int]
    number: int
    call: str
    seconds: float


@dataclass(frozen=True)
class Heartbeat:
    """A heartbeat is a snapshot of what one rank is doing."""

    rank: int
    host: str
    pid: int
    #: The time is read from the clock of the rank's own host.
    time: float
    #: This says how the rank left the job, and is None while it takes part.
    exit_reason: str | None
    digests: dict[str, CallDigest]
    pending: list[PendingCall]
    #: These are the rank's last calls and its main thread's frames. Both end with the latest.
    recent: list[str]
    stack: list[str]
    #: For this long the rank's GPU has had work, and has not finished it.
    gpu_seconds: float = 0.0
    #: This is true once no rank is left for which that GPU could be waiting.
    has_hung_gpu: bool = False
    #: These are the figures of `DistModel.stats`, over the rank's latest steps.
    stats: dict[str, float] = field(default_factory=dict)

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
