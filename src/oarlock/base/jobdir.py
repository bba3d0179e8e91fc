"""The private folder through which oarlock's launchers and their ranks find each other."""

import os
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "OARLOCK_JOB_DIR"


@dataclass(frozen=True)
class JobDir:
    path: Path

    @staticmethod
    def current() -> "JobDir | None":
        """The folder of the job that this process is a rank of, if oarlock started it."""
        path = os.environ.get(VARIABLE)
        return JobDir(Path(path)) if path else None

    @property
    def store(self) -> Path:
        """The file in which the ranks meet, so that a job on one host needs no socket."""
        return self.path / "store"

    @property
    def lifeline(self) -> Path:
        """Locked by the launcher for as long as the ranks may live."""
        return self.path / "lifeline"

    def exit_marker(self, rank: int) -> Path:
        """Appears when the rank has ended, for peers that still expect it to join them."""
        return self.path / f"exited.{rank}"

    def outcome(self, rank: int) -> Path:
        """What the rank's function returned, or its traceback, under `spawn`."""
        return self.path / f"outcome.{rank}"
