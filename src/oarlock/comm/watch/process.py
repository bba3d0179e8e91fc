"""This process's one watchdog, which lives as long as its default group."""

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
from oarlock.comm.watch.watchdog import Watchdog, end_with

_watchdog: Watchdog | None = None
_starts = itertools.count()
#: A mismatch that may have spoilt results. Only a new default group makes up for it.
_fatal_mismatch: OarlockError | None = None
#: A failure that no call has raised. The script cannot have made up for that.
_unobserved: OarlockError | None = None
#: What `stop` has returned, for its caller to raise.
_found_last: CollectiveMismatchError | None = None
#: Closing one brings its last calls' failures to light.
OPEN_TRANSPORTS = weakref.WeakSet[Transport]()
#: The errors of remote calls in the background, by future, until something waits for that.
UNAWAITED_ERRORS: dict[object, BaseException] = {}


def start(store: c10d.Store, rank: int, size: int) -> None:
    """Every rank calls it, once for each default group."""
    global _watchdog, _fatal_mismatch
    if multiprocessing.parent_process():
        _finish_when_child_ends(os.getpid())
    if _watchdog is None and (shared := _heartbeat_store(store, size)):
        serves_store = isinstance(shared, TcpHeartbeatStore) and rendezvous.is_stores_server(rank)
        _watchdog, _fatal_mismatch = Watchdog(shared, rank, size, serves_store), None


def stop(exit_reason: str) -> CollectiveMismatchError | None:
    """Returns a mismatch that has only now come to light."""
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
    """If a call so far may have given a wrong result, or none without the script's knowing."""
    failures = [each.unraised_failure() for each in OPEN_TRANSPORTS if not each.closed]
    if failure := next(filter(None, [_watchdog and _watchdog.mismatch, *failures]), None):
        raise failure


def explain(wait: PendingCall, error: OarlockError) -> OarlockError:
    return _watchdog.explain(wait, error) if _watchdog else error


def note_unobserved(failure: BaseException) -> None:
    """The process goes on, but will not exit with 0."""
    global _unobserved
    if failure is _found_last:
        return
    kind = type(failure) if isinstance(failure, OarlockError) else UsageError
    error = kind(f"A call failed, and nothing waited for it. {failure}")
    _unobserved = _unobserved or error
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def finish_process() -> None:
    """Stops the watchdog. It raises if the job must not count as a success."""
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
        if not hasattr(sys, "last_value"):  # or it fails anyway
            end_with(error)


@functools.cache
def _finish_when_child_ends(_pid: int) -> None:
    """A forked child of `multiprocessing` runs no `atexit` handlers, only these finalizers."""

    def finish() -> None:
        if isinstance(error := sys.exception(), Exception | KeyboardInterrupt):
            sys.last_value = error  # as the interpreter does for a script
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
