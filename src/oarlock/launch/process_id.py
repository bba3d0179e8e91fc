"""Which of a job's processes one is."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from oarlock.base.jobdir import JobDir
from oarlock.base.words import in_ranges

#: The ranks of a job with parameter servers are called its trainers. Its servers are no ranks.
RANK, TRAINER, SERVER = "rank", "trainer", "server"


class ProcessId(NamedTuple):
    role: str
    #: Among all of the job's that have this role.
    number: int

    def __str__(self) -> str:
        return f"{self.role} {self.number}"

    @property
    def is_server(self) -> bool:
        return self.role == SERVER

    def exit_marker(self, job: JobDir) -> Path:
        return (job.server_exit_marker if self.is_server else job.exit_marker)(self.number)


def name_processes(process_ids: Iterable[ProcessId]) -> str:
    """
    >>> name_processes([ProcessId(TRAINER, 1), ProcessId(TRAINER, 0), ProcessId(SERVER, 2)])
    'trainers 0, 1 and server 2'
    """
    by_role: dict[str, list[int]] = {}
    for role, number in process_ids:
        by_role.setdefault(role, []).append(number)
    return " and ".join(f"{role}{'s' * (len(x) > 1)} {in_ranges(x)}" for role, x in by_role.items())
