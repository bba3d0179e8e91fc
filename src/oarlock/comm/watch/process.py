"""Each process has one watchdog, which lives as long as the default group."""

import atexit
import functools
import itertools
import multiprocessing
import multiprocessing.util
import os
import sys
import warnings
import weakref

import torch.distributed as c10d

from oarlock.base import environment
from oarlock.base.errors import CollectiveMismatchError, OarlockError, UsageError
from oarlock.base.heartbeat import PendingCall
from oarlock.base.jobdir import JobDir
from oarlock.comm import rendezvous
from oarlock.comm.transport import Transport
from oarlock.comm.watch.flight_recorder import RECORDER
from oarlock.comm.watch.heartbeat_store import FileHeartbeatStore, HeartbeatStore, TcpHeartbeatStore
from oarlock.comm.watch.recent_steps import RECENT_STEPS
from oarlock.comm.watch.watchdog import Watchdog, end_with

_watchdog: Watchdog | None = None
_starts = itertools.count()
#: This mismatch may have corrupted results. Only a new default group clears it.
_fatal_mismatch: OarlockError | None = None
#: No call has raised this failure, so the script cannot have handled it.
_unobserved: OarlockError | None = None
#: `stop` has returned this mismatch, for its caller to raise.
_found_last: CollectiveMismatchError | None = None
#: These are closed at exit, which reveals the failures of their last calls.
OPEN_TRANSPORTS = weakref.WeakSet[Transport]()
#: This holds the error of each asynchronous remote call, until its future is waited for.
UNAWAITED_ERRORS: dict[object, BaseException] = {}


def start(store: c10d.Store, rank: int, size: int) -> None:
    """Start the watchdog. Every rank calls this once for each default group."""
    global _watchdog, _fatal_mismatch
    RECENT_STEPS.clear()
    if multiprocessing.parent_process():
        _finish_when_child_ends(os.getpid())
    if _watchdog is None and (shared := _heartbeat_store(store, size)):
        serves_store = isinstance(shared, TcpHeartbeatStore) and rendezvous.is_stores_server(rank)
        _watchdog, _fatal_mismatch = Watchdog(shared, rank, size, serves_store), None


def stop(exit_reason: str) -> CollectiveMismatchError | None:
    """Stop the watchdog, and return any mismatch that only its last comparison has found."""
    global _watchdog, _fatal_mismatch, _found_last
    watchdog, _watchdog = _watchdog, None
    if watchdog is None:
        return None
    known = watchdog.mismatch
    watchdog.stop(exit_reason)
    _fatal_mismatch = _fatal_mismatch or watchdog.mismatch
    _found_last = None if known else watchdog.mismatch
    return _found_last


def watchdog() -> Watchdog | None:
    return _watchdog


def raise_known_failure() -> None:
    """Raise if an earlier call may have given a wrong result, or has failed unnoticed."""
    failures = [each.unraised_failure() for each in OPEN_TRANSPORTS if not each.closed]
    if failure := next(filter(None, [_watchdog and _watchdog.mismatch, *failures]), None):
        raise failure


def explain(wait: PendingCall, error: OarlockError) -> OarlockError:
    return _watchdog.explain(wait, error) if _watchdog else error


def note_unobserved(failure: BaseException) -> None:
    """Warn of a failure that nothing waited for. The process goes on, but will not exit with 0."""
    global _unobserved
    if failure is _found_last:
        return
    kind = type(failure) if isinstance(failure, OarlockError) else UsageError
    error = kind(f"A call failed, and nothing waited for it. {failure}")
    _unobserved = _unobserved or error
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def finish_process() -> None:
    """Stop the watchdog and close all transports. Raise if the job must not count as a success."""
    error = getattr(sys, "last_value", None)
    stop(f"failed with {type(error).__name__}" if error else "exited")
    for transport in list(OPEN_TRANSPORTS):
        (transport.abandon if error else transport.close)()
    if UNAWAITED_ERRORS and not error:
        note_unobserved(next(iter(UNAWAITED_ERRORS.copy().values())))
    if failure := _fatal_mismatch or _unobserved:
        raise failure


@atexit.register
def _finish_at_exit() -> None:
    try:
        finish_process()
    except OarlockError as error:
        if not hasattr(sys, "last_value"):  # otherwise the process fails anyway
            end_with(error)


@functools.cache
def _finish_when_child_ends(_pid: int) -> None:
    """A forked child of `multiprocessing` runs no `atexit` handlers, only these finalizers."""

    def finish() -> None:
        if isinstance(error := sys.exception(), Exception | KeyboardInterrupt):
            sys.last_value = error  # the interpreter does this for a script
        _finish_at_exit()

    # The priority puts it after any checkpoint that is still being saved.
    multiprocessing.util.Finalize(None, finish, exitpriority=-2000)


def _heartbeat_store(store: c10d.Store, size: int) -> HeartbeatStore | None:
    name, job = f"heartbeats.{environment.restart_count()}.{next(_starts)}", JobDir.current()
    if job and not environment.launchers_store() and size == environment.world_size():
        return FileHeartbeatStore(job, name)
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    return TcpHeartbeatStore(store, f"oarlock/{name}") if isinstance(store, c10d.TCPStore) else None


def _disown_after_fork() -> None:
    global _watchdog, _fatal_mismatch, _unobserved, _starts
    if _watchdog:
        _watchdog.disown()
    _watchdog, _fatal_mismatch, _unobserved, _starts = None, None, None, itertools.count()
    OPEN_TRANSPORTS.clear()
    UNAWAITED_ERRORS.clear()
    RECORDER.forget(everything=True)


os.register_at_fork(after_in_child=_disown_after_fork)
