"""A pool of ranks stays up between tests, so that each test starts quickly."""

import atexit
import contextlib
import io
import multiprocessing
import multiprocessing.connection
import pickle
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from oarlock.base import host
from oarlock.base.errors import CollectiveTimeoutError
from oarlock.base.words import name_ranks
from oarlock.launch.by_value import FunctionPickler
from oarlock.launch.function_job import FunctionJob
from oarlock.launch.job import ProcessFailure
from oarlock.launch.layout import HostLayout
from oarlock.testing import worker

_T = TypeVar("_T")

# Importing these takes each rank seconds, unless it is forked from a process that already has.
_PRELOADED = ["oarlock.distributed._sharding", "oarlock.testing.worker", "torch._dynamo"]
_SECONDS_TO_START = 120.0
_SECONDS_AFTER_FAILURE = 1.0


class Ranks:
    """This pool has `size` processes, on which `run` calls a function as one job.

    They start on first use, and again after a run that failed. As with `multiprocessing`, a script
    that uses them needs an `if __name__ == "__main__":` guard.

    Args:
        backend: `"shm"`, `"gloo"` or `"nccl"`; by default, what `init_parallel_env` chooses.
        timeout: The seconds after which a run counts as hung.
    """

    def __init__(self, size: int, backend: str | None = None, timeout: float = 60.0) -> None:
        self.size = size
        self._layout = HostLayout.choose(size, devices=None)
        self._variables = {"PADDLE_DISTRI_BACKEND": backend} if backend else {}
        self._timeout = timeout
        self._job: FunctionJob | None = None
        self._pipes: list[Connection] = []

    def run(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[_T]:
        """Call `function(*args, **kwargs)` on every rank, and return the results in rank order.

        Each run has a fresh default group. The function may be a lambda or a closure. If a rank
        raises or dies, the error names it and shows its traceback. If the run hangs, it is a
        `TimeoutError` that shows where each unfinished rank stands.
        """
        request = pickle.dumps((sys.path, Path.cwd(), _pickled_call(function, args, kwargs)))
        try:
            job = self._job or self._start()
            for pipe in self._pipes:
                with contextlib.suppress(BrokenPipeError):  # the death is reported below
                    pipe.send_bytes(request)
            return self._collect(job, self._timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the processes."""
        atexit.unregister(self.close)
        job, self._job = self._job, None
        while self._pipes:
            self._pipes.pop().close()
        if job is not None:
            job.stop(grace=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> FunctionJob:
        # Whatever touched CUDA during those imports would not survive a fork.
        method = "forkserver" if sys.platform == "linux" and not host.visible_gpus() else "spawn"
        multiprocessing.set_forkserver_preload(_PRELOADED)
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(self.size)), strict=True)
        job = self._job = FunctionJob(self._layout, self._variables)
        self._pipes = list(ours)
        job.start(worker.serve, [(pipe,) for pipe in theirs], method, daemon=False)
        # This is registered after the start, so that it runs before multiprocessing's join.
        atexit.register(self.close)
        for pipe in theirs:
            pipe.close()
        self._collect(job, _SECONDS_TO_START)
        return job

    def _collect(self, job: FunctionJob, timeout: float) -> list[Any]:
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results: dict[int, Any] = {}
        failures: list[ProcessFailure] = []
        deadline = time.monotonic() + timeout
        while waiting and all(failure.is_secondary for failure in failures):
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                break
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                rank = waiting.pop(pipe)
                try:
                    succeeded, outcome = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    job.processes[rank].join()
                    failures.append(job.failure_of(rank))
                    continue
                if succeeded:
                    results[rank] = outcome
                else:
                    failures.append(ProcessFailure(job.topology.process_ids[rank], None, outcome))
            if failures:
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
        if failures:
            raise min(failures, key=lambda failure: failure.is_secondary).as_error()
        if waiting:
            raise _hang_report(job, sorted(waiting.values()), timeout)
        return [results[rank] for rank in range(self.size)]


def _pickled_call(function: Callable[..., Any], args: Any, kwargs: Any) -> bytes:
    # A test module may not be importable by name, and only pytest's copy has rewritten asserts.
    module = sys.modules.get(getattr(function, "__module__", ""))
    with contextlib.ExitStack() as registration:
        if type(getattr(module, "__loader__", None)).__module__.startswith("_pytest."):
            cloudpickle.register_pickle_by_value(module)
            registration.callback(cloudpickle.unregister_pickle_by_value, module)
        buffer = io.BytesIO()
        FunctionPickler(buffer).dump((function, args, kwargs))
        return buffer.getvalue()


def _hang_report(job: FunctionJob, ranks: list[int], timeout: float) -> CollectiveTimeoutError:
    for rank in ranks:
        job.send_signal(rank, worker.DUMP_STACKS)
    time.sleep(0.3)
    report = f"{name_ranks(ranks).capitalize()} did not finish within {timeout:g} s."
    for rank in ranks:
        path = worker.stacks_path(job.dir, rank)
        stacks = path.read_text(errors="replace") if path.exists() else ""
        report += f"\n\nRank {rank}:\n{stacks.rstrip() or '(does not answer)'}"
    return CollectiveTimeoutError(report)
