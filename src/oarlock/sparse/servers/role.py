"""A role says what a process is in a job with parameter servers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.base import environment, network
from oarlock.base.errors import ArgumentError
from oarlock.base.secret import secret_for

Endpoint = tuple[str, int]
_SERVERS = "PADDLE_PSERVERS_IP_PORT_LIST"


@dataclass(frozen=True)
class ProcessRole:
    #: In a job without servers, every rank is a trainer.
    servers: tuple[Endpoint, ...]
    trainers: int
    is_server: bool
    #: This is its number among the servers, or among the trainers.
    index: int

    @staticmethod
    def from_environment() -> "ProcessRole":
        servers = endpoints(os.environ.get(_SERVERS, ""), _SERVERS)
        if not environment.is_server():
            index, trainers = environment.checked_rank_and_size()
            return ProcessRole(servers, trainers, False, index)
        own = f"{os.environ.get('POD_IP', '')}:{os.environ.get('PADDLE_PORT', '')}"
        index = index_among(servers, own, "POD_IP:PADDLE_PORT")
        return ProcessRole(servers, environment.world_size(), True, index)

    @property
    def secret(self) -> bytes:
        return secret_for(all(network.is_loopback(host) for host, _ in self.servers))


def endpoints(listed: str | Sequence[str], source: str) -> tuple[Endpoint, ...]:
    entries = listed.replace(",", " ").split() if isinstance(listed, str) else listed
    found = tuple(environment.parse_endpoint(each, f"Each of {source}") for each in entries)
    if len(set(found)) < len(found):
        raise ArgumentError(f"{source} lists a server twice: {listed}")
    return found


def index_among(servers: Sequence[Endpoint], endpoint: str, source: str) -> int:
    if (own := environment.parse_endpoint(endpoint, source)) not in servers:
        listed = ", ".join(network.endpoint(*each) for each in servers) or "none"
        raise ArgumentError(f"{source} is {endpoint}, but the job's servers are {listed}.")
    return servers.index(own)
