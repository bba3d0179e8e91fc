"""A process id names one of a job's processes by its role and its number."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from oarlock.base.jobdir import JobDir
from oarlock.base.words import in_ranges

#: In a job with parameter servers, the ranks are called trainers. A server is not a rank.
RANK, TRAINER, SERVER = "rank", "trainer", "server"


class ProcessId(NamedTuple):
    """This id is the same on every host, unlike the operating system's pid."""

    role: str
    #: The number counts all the job's processes that have this role.
    number: int

    def __str__(self) -> str:
        return f"{self.role} {self.number}"

    @property
    def is_server(self) -> bool:
        return self.role == SERVER

    def exit_marker(self, job: JobDir) -> Path:
        return (job.server_exit_marker if self.is_server else job.exit_marker)(self.number)


def name_processes(process_ids: Iterable[ProcessId]) -> str:
    """Name several processes in a message.

    >>> name_processes([ProcessId(TRAINER, 1), ProcessId(TRAINER, 0), ProcessId(SERVER, 2)])
    'trainers 0, 1 and server 2'
    """
    by_role: dict[str, list[int]] = {}
    for role, number in process_ids:
        by_role.setdefault(role, []).append(number)
    return " and ".join(f"{role}{'s' * (len(x) > 1)} {in_ranges(x)}" for role, x in by_role.items())
