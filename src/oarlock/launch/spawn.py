"""`spawn`: a function on every rank, through `multiprocessing`."""

import atexit
import functools
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import shlex
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, Self

import cloudpickle

from oarlock.base import host
from oarlock.base.errors import ArgumentError, ArgumentTypeError, RankFailedError, unknown_name
from oarlock.base.jobdir import JobDir
from oarlock.base.network import LOOPBACK
from oarlock.launch.job import Job
from oarlock.launch.keeper import fork_kept_rank
from oarlock.launch.layout import Layout
from oarlock.launch.seats import RANK, Seat

_OPTIONS = ("start_method", "gpus", "xpus", "ips", "backend", "print_config")
_DEPRECATED = ("selected_devices", "started_port", "cluster_node_ips", "node_ip", "use_paddlecloud")


class _RankName(str):
    """A process's name, which on arrival in the child makes that process a rank.

    The keeper must fork, and OMP_NUM_THREADS be set, before the child imports the user's main
    module, which may start CUDA or a thread pool. The name is all that arrives before that.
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
        fork_kept_rank(job, Seat(RANK, rank))
    return f"rank {rank}"


def _reset_inherited_torch() -> None:
    """A forked rank starts with its parent's threads and groups."""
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
        # `multiprocessing` runs no exit handlers, and the last calls have yet to be compared.
        if watch := sys.modules.get("oarlock.comm.watch.process"):
            watch.finish_process()
        job.outcome(rank).write_bytes(cloudpickle.dumps(result))
    except Exception:
        job.outcome(rank).write_bytes(pickle.dumps(traceback.format_exc()))
        sys.exit(1)


class FunctionJob(Job):
    def __init__(self, layout: Layout, extra_variables: Mapping[str, str]) -> None:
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
            # Read at once, as the folder goes when the job stops.
            if status is not None and rank not in self._outcomes:
                path = self.dir.outcome(rank)
                self._outcomes[rank] = path.read_bytes() if path.exists() else b""
        return statuses

    def await_change(self, seconds: float | None) -> None:
        running = [process for process in self.processes if process.exitcode is None]
        if running:
            # Not for ever: a keeper that was killed may have left a child holding its sentinel.
            limit = 1.0 if seconds is None else min(seconds, 1.0)
            ready = multiprocessing.connection.wait([each.sentinel for each in running], limit)
            for process in running:
                if process.sentinel in ready:
                    process.join()

    def outcome(self, rank: int) -> Any:
        """What an ended rank returned, or its traceback; None if it exited in some other way."""
        return pickle.loads(self._outcomes[rank]) if self._outcomes[rank] else None

    def _last_words(self, rank: int) -> str:
        return (self.outcome(rank) or "") if self.processes[rank].exitcode == 1 else ""

    def keeper_pid(self, rank: int) -> int:
        return self.processes[rank].pid or 0


class _OutcomeQueue:
    """Holds at most one item, which is there once the rank has ended."""

    def __init__(self, context: "SpawnContext", job: FunctionJob, rank: int, status: int) -> None:
        self._context = context
        self._job = job
        self._rank = rank
        self._status = status
        self._taken = False

    def empty(self) -> bool:
        return self._taken or self._job.statuses()[self._rank] != self._status

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Waits for the item. Raises the job's failure, or `queue.Empty`, if it will not come."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout) if block else 0
        while (
            self._job.statuses()[self._rank] is None and (left := deadline - time.monotonic()) > 0
        ):
            try:
                self._context.join(left)
            except RankFailedError:
                break
        if self.empty():
            if not self._taken:
                self._context.join(0)
            raise queue.Empty
        self._taken = True
        return self._job.outcome(self._rank)


class SpawnContext:
    """The ranks that `spawn` started."""

    def __init__(self, job: FunctionJob, daemon: bool) -> None:
        self._job = job
        self._error: RankFailedError | None = None
        ranks = range(job.layout.size)
        self.processes = job.processes
        self.return_queues = [_OutcomeQueue(self, job, rank, status=0) for rank in ranks]
        self.error_queues = [_OutcomeQueue(self, job, rank, status=1) for rank in ranks]
        self._at_exit = job.stop if daemon else functools.partial(_join_all, self)
        atexit.register(self._at_exit)

    def join(self, timeout: float | None = None) -> bool:
        """Waits for the next rank to end, and says whether all have.

        If one has failed, it stops the rest and raises an error with that rank's traceback.
        """
        job = self._job
        if self._error is None:
            deadline = time.monotonic() + (math.inf if timeout is None else timeout)
            before = job.statuses()
            while job.statuses() == before and None in before and not any(before):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                job.await_change(left)
            running = job.is_running()
            if failure := job.first_real_failure():
                self._error = failure.as_error()
            elif running:
                return False
            self._stop()
        if self._error is not None:
            raise self._error
        return True

    def _stop(self) -> None:
        atexit.unregister(self._at_exit)
        self._job.stop()


def _join_all(context: SpawnContext) -> None:
    try:
        while not context.join():
            pass
    finally:
        context._stop()


def spawn(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    **options: Any,
) -> SpawnContext:
    """Runs `func(*args)` on `nprocs` ranks of this host; `func` calls `init_parallel_env` itself.

    `nprocs=-1` means one for each GPU, or else for each core. `return_queues[i].get()` of the
    result is what rank i returned. If a rank fails the others stop, and its traceback is raised.

    Options: `start_method` (`"spawn"`), `gpus` (such as `"0,1"`), `backend` (`"auto"`), and
    `print_config` (False), which prints the variables that each rank is given.
    """
    if not callable(func) or not isinstance(args, tuple | list):
        raise ArgumentTypeError("spawn takes a function and a tuple of its arguments, as (x,).")
    options = _current_options(options)
    size = None if nprocs == -1 else nprocs
    layout = Layout.choose(size, options.get("gpus"), without_gpus=host.available_cores())
    backend = options.get("backend", "auto")
    job = FunctionJob(layout, {} if backend == "auto" else {"PADDLE_DISTRI_BACKEND": backend})
    if options.get("print_config"):
        for rank in range(layout.size):
            print(f"rank {rank}:", *(f"{k}={v}" for k, v in job.variables(rank).items()))
    job.start(func, [args] * layout.size, options.get("start_method", "spawn"), daemon)
    context = SpawnContext(job, daemon)
    if join:
        _join_all(context)
    return context


def _current_options(given: dict[str, Any]) -> dict[str, Any]:
    for name in given:
        if name in _DEPRECATED:
            warnings.warn(f"spawn's option {name} is deprecated.", FutureWarning, stacklevel=3)
        elif name not in _OPTIONS:
            raise unknown_name("spawn option", name, _OPTIONS)
    options = {name: value for name, value in given.items() if value is not None}
    if "selected_devices" in options:
        options.setdefault("gpus", options["selected_devices"])
    hosts = {options.get(name, LOOPBACK) for name in ("ips", "cluster_node_ips", "node_ip")}
    if hosts - {LOOPBACK, "localhost"} or options.get("use_paddlecloud"):
        raise ArgumentError("spawn starts ranks on this host only, and they meet on loopback.")
    if "xpus" in options:
        raise ArgumentError("xpus names Kunlun devices, which PyTorch does not support.")
    for name, known in (
        ("start_method", multiprocessing.get_all_start_methods()),
        ("backend", ("auto", "shm", "gloo", "nccl")),
    ):
        if name in options and options[name] not in known:
            raise unknown_name(name, str(options[name]), known)
    return options
