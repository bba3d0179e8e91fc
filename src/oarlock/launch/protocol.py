"""What a job's launchers tell the one that coordinates them, and what that one orders."""

from dataclasses import dataclass, field
from typing import Literal

from oarlock.base.words import printable
from oarlock.launch.process_id import ProcessId


@dataclass(frozen=True)
class ElasticPolicy:
    #: The fewest and the most hosts.
    least: int = 1
    most: int = 1
    max_restarts: int = 0
    #: Whether a running job takes in hosts that come, and whether one whose rank fails leaves it.
    grows: bool = False
    drops_failed_hosts: bool = False
    #: How long a job with enough hosts waits for more. With too few, it waits ten times as long.
    seconds_for_more: float = 30.0
    sorts_by_address: bool = False
    #: The hosts' addresses by rank, if they are known.
    expected: tuple[str, ...] = ()
    #: Whether it takes a parameter server and a trainer to start.
    needs_servers: bool = False

    @property
    def seconds_for_enough(self) -> float:
        return 10 * self.seconds_for_more


@dataclass(frozen=True)
class HostFault:
    message: str
    exit_code: int = 1
    #: A knock-on fault follows from another. After a preemption the ranks may still save.
    kind: Literal["preempted", "lost", "failed", "secondary"] = "failed"


@dataclass(frozen=True)
class HostStatus:
    """A launcher's latest word."""

    name: str
    address: str
    #: The address at which it has reached the master.
    master_address: str
    #: The rank among the hosts that it has asked for.
    rank: int | None = None
    #: Those that a rank mapping or a list of endpoints gives it.
    ranks: tuple[int, ...] = ()
    servers: tuple[int, ...] = ()
    #: For its next start: one for each rank, and one more; and one for each server.
    ports: tuple[int, ...] = ()
    server_ports: tuple[int, ...] = ()
    #: The last round that it was part of, and how that stands or has ended.
    round: int = -1
    is_running: bool = False
    has_succeeded: bool = False
    fault: HostFault | None = None
    #: Its processes that have exited with 0.
    exited: tuple[ProcessId, ...] = ()
    #: Whether it runs on only so that its servers outlast the trainers of other hosts.
    has_stopped_ranks: bool = False
    #: The latest that one of its ranks has made.
    report: str = ""
    is_leaving: bool = False

    def __str__(self) -> str:
        name, address = printable(self.name), printable(self.address)
        return name if name == address else f"{name} ({address})"


@dataclass(frozen=True)
class HostAssignment:
    #: Launchers are numbered as they come, from the master's 0.
    number: int
    address: str
    ports: tuple[int, ...]
    ranks: tuple[int, ...]
    server_ports: tuple[int, ...] = ()
    servers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Directive:
    action: Literal["wait", "run", "stop", "end"] = "wait"
    #: Each start of the ranks is a round, with keys of its own in the store.
    round: int = -1
    members: tuple[HostAssignment, ...] = ()
    #: For every launcher to show.
    message: str = ""
    exit_code: int = 0
    #: Whether the ranks that it stops may save first.
    is_graceful: bool = False
    #: Whether any host's ranks may still run, and so need the servers.
    has_ranks_left: bool = False
    exited: tuple[ProcessId, ...] = ()
    reports: dict[int, str] = field(default_factory=dict)

    def position_of(self, number: int) -> int | None:
        return next((i for i, x in enumerate(self.members) if x.number == number), None)
