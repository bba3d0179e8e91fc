"""A function job runs a function on each of this host's ranks, through `multiprocessing`."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, Self

import cloudpickle

from oarlock.base.jobdir import JobDir
from oarlock.launch.job import Job
from oarlock.launch.layout import HostLayout
from oarlock.launch.process_id import RANK, ProcessId
from oarlock.launch.supervisor import fork_supervised


class _RankName(str):
    """Unpickling this process name in the child turns that process into a rank.

    The supervisor must fork, and OMP_NUM_THREADS must be set, before the child imports the user's
    main module, which may start CUDA or a thread pool. Only the name arrives before that.
    """

    arrival: tuple[JobDir, int, dict[str, str]]

    def __new__(cls, job: JobDir, rank: int, environment: dict[str, str]) -> Self:
        name = super().__new__(cls, f"rank {rank}")
        name.arrival = (job, rank, environment)
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return _become_rank, self.arrival


def _become_rank(job: JobDir, rank: int, environment: dict[str, str]) -> str:
    if JobDir.current() != job:
        os.environ.clear()
        os.environ.update(environment)
        fork_supervised(job, ProcessId(RANK, rank))
    return f"rank {rank}"


def _reset_inherited_torch() -> None:
    """Reset the thread count and the groups that a forked rank inherits from its parent."""
    if torch := sys.modules.get("torch"):
        if (threads := os.environ["OMP_NUM_THREADS"]).isdecimal():
            torch.set_num_threads(int(threads))
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _run_rank(
    arrival: tuple[JobDir, int, dict[str, str]],
    forked: bool,
    func: Callable[..., Any],
    args: Sequence[Any],
) -> None:
    _become_rank(*arrival)  # under fork, nothing was unpickled
    job, rank, _ = arrival
    # A file, unlike a pipe, takes a result of any size while the parent is not reading.
    try:
        if forked:
            _reset_inherited_torch()
        result = func(*args)
        # A failure of the last calls must come to light before a result is written.
        if watch := sys.modules.get("oarlock.comm.watch.process"):
            watch.finish_process()
        job.outcome(rank).write_bytes(_pickled(result))
    except Exception as error:
        sys.last_value = error  # exit handlers must not wait for calls that will never finish
        job.outcome(rank).write_bytes(pickle.dumps(traceback.format_exc()))
        sys.exit(1)


def _pickled(result: object) -> bytes:
    """Refer to classes by name if possible. One that came by value would overwrite the parent's."""
    try:
        return pickle.dumps(result)
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(result)  # type: ignore[no-any-return]


class FunctionJob(Job):
    """Each process of this job is a supervisor whose child calls the function."""

    def __init__(self, layout: HostLayout, extra_variables: Mapping[str, str]) -> None:
        super().__init__(layout)
        self._extra_variables = dict(extra_variables)
        self.processes: list[BaseProcess] = []
        self._outcomes: dict[int, bytes] = {}

    def start(
        self,
        func: Callable[..., Any],
        args_by_rank: Iterable[Sequence[Any]],
        start_method: str,
        daemon: bool,
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.describe(shlex.join(sys.orig_argv), "spawn")
        try:
            for rank, args in enumerate(args_by_rank):
                name = _RankName(self.dir, rank, self.environment(rank))
                bound = (name.arrival, start_method != "spawn", func, args)
                process = context.Process(target=_run_rank, name=name, args=bound, daemon=daemon)
                process.start()
                self.processes.append(process)
        except BaseException:
            self.stop(grace=0)
            raise

    def variables(self, rank: int) -> dict[str, str]:
        return super().variables(rank) | self._extra_variables

    def statuses(self) -> list[int | None]:
        statuses = [process.exitcode for process in self.processes]
        for rank, status in enumerate(statuses):
            # Read the outcome at once, as the folder is removed when the job stops.
            if status is not None and rank not in self._outcomes:
                path = self.dir.outcome(rank)
                self._outcomes[rank] = path.read_bytes() if path.exists() else b""
        return statuses

    def await_change(self, seconds: float | None) -> None:
        running = [process for process in self.processes if process.exitcode is None]
        if running:
            # The wait is bounded, as a killed supervisor's child may keep its sentinel open.
            limit = 1.0 if seconds is None else min(seconds, 1.0)
            ready = multiprocessing.connection.wait([each.sentinel for each in running], limit)
            for process in running:
                if process.sentinel in ready:
                    process.join()

    def outcome(self, rank: int) -> Any:
        """Return an ended rank's result or traceback, or None if it exited in some other way."""
        return pickle.loads(self._outcomes[rank]) if self._outcomes[rank] else None

    def _error_output(self, rank: int) -> str:
        return (self.outcome(rank) or "") if self.processes[rank].exitcode == 1 else ""

    def supervisor_pid(self, rank: int) -> int:
        return self.processes[rank].pid or 0
