"""Where a launcher says how its host is doing, and learns its orders. This is for one host."""

import platform
import time
from dataclasses import replace
from typing import Any

from oarlock.base.network import LOOPBACK
from oarlock.launch.coordinator import Coordinator
from oarlock.launch.protocol import Directive, ElasticPolicy, HostStatus


class Rendezvous:
    #: This launcher's, among those of the job.
    number = 0
    #: Where the ranks meet, if not in their folder.
    store_endpoint: str | None = None
    #: How long to wait before asking for the orders again.
    pause = 0.0

    def __init__(self, policy: ElasticPolicy) -> None:
        self.policy = policy
        self.host = HostStatus(platform.node(), LOOPBACK, LOOPBACK)
        self._coordinator = Coordinator(policy)

    def open(self) -> None:
        """Returns once the master has been reached."""

    def update_status(self, **changes: Any) -> None:
        self.host = replace(self.host, **changes)

    def directive(self) -> Directive:
        return self._coordinator.decide({self.number: self.host}, time.monotonic())

    def close(self, exit_code: int) -> None:
        """Lets the others know that this launcher ends."""
