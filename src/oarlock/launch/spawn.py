"""`spawn` runs a function on several ranks, and returns a context that tracks them."""

import atexit
import contextlib
import functools
import math
import multiprocessing
import multiprocessing.connection
import queue
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oarlock.base import host
from oarlock.base.errors import ArgumentError, ArgumentTypeError, RankFailedError, unknown_name
from oarlock.base.network import LOOPBACK
from oarlock.launch.by_value import (
    CallByName,
    CallByValue,
    is_main_importable,
    without_missing_main_file,
)
from oarlock.launch.function_job import FunctionJob
from oarlock.launch.layout import HostLayout

_OPTIONS = ("start_method", "gpus", "xpus", "ips", "backend", "print_config")
_DEPRECATED = ("selected_devices", "started_port", "cluster_node_ips", "node_ip", "use_paddlecloud")


class _OutcomeQueue:
    """This queue holds at most one item, which is there once the rank has ended."""

    def __init__(self, context: "SpawnContext", job: FunctionJob, rank: int, status: int) -> None:
        self._context = context
        self._job = job
        self._rank = rank
        self._status = status
        self._taken = False

    def empty(self) -> bool:
        return self._taken or self._job.statuses()[self._rank] != self._status

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Wait for the item. If it will not come, raise the job's failure or `queue.Empty`."""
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
    """A context tracks the ranks that `spawn` started."""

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
        """Wait for the next rank to end, and return whether all have.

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
        with _passing_sigterm_on(context._job):
            while not context.join():
                pass
    finally:
        context._stop()


@contextlib.contextmanager
def _passing_sigterm_on(job: FunctionJob) -> Iterator[None]:
    """Give the ranks time to save on SIGTERM, since they are killed when this process ends."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        job.stop(grace=job.grace(may_save=True))
        signal.raise_signal(number)

    with contextlib.ExitStack() as undo:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


def spawn(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    **options: Any,
) -> SpawnContext:
    """Run `func(*args)` on `nprocs` ranks of this host. `func` calls `init_parallel_env` itself.

    `nprocs=-1` means one for each GPU, or else for each core. `return_queues[i].get()` of the
    result is what rank i returned. If a rank fails the others stop, and its traceback is raised.
    From a notebook, each rank gets a copy of `func` and of the global variables that it uses.

    Options: `start_method` (`"spawn"`), `gpus` (such as `"0,1"`), `backend` (`"auto"`), and
    `print_config` (False), which prints the variables that each rank is given.
    """
    if not callable(func) or not isinstance(args, tuple | list):
        raise ArgumentTypeError("spawn takes a function and a tuple of its arguments, as (x,).")
    options = _current_options(options)
    size = None if nprocs == -1 else nprocs
    layout = HostLayout.choose(size, options.get("gpus"), without_gpus=host.available_cores())
    backend = options.get("backend", "auto")
    job = FunctionJob(layout, {} if backend == "auto" else {"PADDLE_DISTRI_BACKEND": backend})
    if options.get("print_config"):
        for rank in range(layout.size):
            print(f"rank {rank}:", *(f"{k}={v}" for k, v in job.variables(rank).items()))
    call = (CallByName if is_main_importable() else CallByValue)(func, args)
    with without_missing_main_file():
        job.start(call, [()] * layout.size, options.get("start_method", "spawn"), daemon)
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
