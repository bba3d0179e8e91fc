"""These functions let a worker join the others, call them, and leave."""

import contextlib
import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as c10d

from oarlock.base import environment, network
from oarlock.base.errors import (
    ArgumentError,
    ArgumentTypeError,
    CollectiveTimeoutError,
    RpcError,
    UnavailableError,
    UnknownWorkerError,
    UsageError,
    unknown_name,
)
from oarlock.base.jobdir import JobDir
from oarlock.base.secret import secret_for
from oarlock.comm import rendezvous
from oarlock.rpc import wire
from oarlock.rpc.client import Client, WorkerInfo
from oarlock.rpc.futures import CallerPool, Future
from oarlock.rpc.packing import Parts, packed
from oarlock.rpc.server import Server


@dataclass
class _Agent:
    own: WorkerInfo
    workers: dict[str, WorkerInfo]
    server: Server
    client: Client
    callers: CallerPool = field(default_factory=CallerPool)
    #: This is set once the worker's own calls are over.
    is_done: threading.Event = field(default_factory=threading.Event)


_agent: _Agent | None = None


def init_rpc(
    name: str,
    rank: int | None = None,
    world_size: int | None = None,
    master_endpoint: str | None = None,
) -> None:
    """Join the other workers under this name, and return once all of them have.

    The defaults are those that the launcher gives. The worker listens at `PADDLE_WORKER_ENDPOINT`,
    or else on a free port of the address from which it reaches the master.
    """
    global _agent
    if _agent is not None:
        raise UsageError("init_rpc has been called already. Call shutdown first.")
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"A worker's name must be some text, not {name!r}.")
    size = environment.world_size() if world_size is None else world_size
    rank = environment.rank() if rank is None else rank
    if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
        raise ArgumentError(f"rank must be from 0 to world_size - 1, but is {rank!r} of {size!r}.")
    master = _master(master_endpoint, size)
    address, port = _own_endpoint(master)
    try:
        listener = network.listener(address, port)
    except OSError as error:
        where = network.endpoint(address, port)
        raise UnavailableError(f"Worker {name!r} cannot listen at {where}: {error}") from None
    with contextlib.ExitStack() as undo:
        undo.callback(listener.close)
        store = _store(rank, size, master)
        own = WorkerInfo(name, rank, address, listener.getsockname()[1])
        workers, secret = _rendezvous(store, own, size)
        _agent = _Agent(workers[name], workers, Server(listener, secret), Client(secret))
        undo.callback(_close, _agent)
        _agent.server.start()
        _try_neighbours(store, _agent)
        undo.pop_all()


def rpc_sync(
    to: str,
    fn: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = -1,
) -> Any:
    """Run `fn(*args, **kwargs)` on the worker with that name, and return the result.

    What `fn` raises is raised here, with the remote traceback as a note. After `timeout` seconds,
    if that is more than 0, it is a `TimeoutError`; a worker that is gone is a `ConnectionError`.
    """
    return _joined().client.call(
        get_worker_info(to), _request(fn, args, kwargs), _deadline(timeout)
    )


def rpc_async(
    to: str,
    fn: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = -1,
) -> Future:
    """Start `rpc_sync` in the background, and return a future whose `wait()` gives the result.

    The arguments are copied before it returns, so they may be changed at once.
    """
    agent, worker, deadline = _joined(), get_worker_info(to), _deadline(timeout)
    request = [bytes(each) for each in _request(fn, args, kwargs)]
    return agent.callers.start(functools.partial(agent.client.call, worker, request, deadline))


def get_worker_info(name: str) -> WorkerInfo:
    """Return that worker's `name`, `rank`, `ip` and `port`."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A worker is called by its name, not by {name!r}.")
    if name not in (workers := _joined().workers):
        raise UnknownWorkerError(str(unknown_name("worker", name, workers)))
    return workers[name]


def get_current_worker_info() -> WorkerInfo:
    """Return this worker's `name`, `rank`, `ip` and `port`."""
    return _joined().own


def get_all_worker_infos() -> list[WorkerInfo]:
    """Return every worker's `name`, `rank`, `ip` and `port`, in rank order."""
    return list(_joined().workers.values())


def shutdown() -> None:
    """Serve calls until every worker has called this or is gone, and then stop."""
    agent = _joined()
    try:
        agent.callers.finish()
        agent.is_done.set()
        for worker in agent.workers.values():
            with contextlib.suppress(RpcError):
                agent.client.call(worker, _request(_await_shutdown, None, None), None)
    finally:
        _close(agent)


def _close(agent: _Agent) -> None:
    global _agent
    _agent = None
    for each in (agent.callers, agent.client, agent.server):
        each.close()


def _await_shutdown() -> None:
    if agent := _agent:
        agent.is_done.wait()


def _joined() -> _Agent:
    if _agent is None:
        raise UsageError("Call init_rpc first, on every worker.")
    return _agent


def _request(fn: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Parts:
    if not callable(fn):
        raise ArgumentTypeError(f"fn must be callable, not {fn!r}.")
    if not isinstance(args, list | tuple | None):
        raise ArgumentTypeError(f"args must be a tuple or a list, not a {type(args).__name__}.")
    try:
        request = packed((fn, args or (), kwargs or {}))
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise ArgumentTypeError(f"Only what pickle can hold can be sent: {error}") from error
    wire.check_size(request)
    return request


def _deadline(timeout: float | None) -> float | None:
    return time.monotonic() + timeout if timeout and 0 < timeout < threading.TIMEOUT_MAX else None


def _master(given: str | None, size: int) -> tuple[str, int] | None:
    """Return the master's address, or None if the workers use the job's own rendezvous."""
    if given == f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}":
        return environment.master_endpoint()
    if given is not None:
        return environment.parse_endpoint(given, "master_endpoint")
    if JobDir.current() or size == 1:
        return None
    if listed := os.environ.get("PADDLE_MASTER_ENDPOINT"):
        return environment.parse_endpoint(listed, "PADDLE_MASTER_ENDPOINT")
    return environment.master_endpoint()


def _own_endpoint(master: tuple[str, int] | None) -> tuple[str, int]:
    if listed := os.environ.get("PADDLE_WORKER_ENDPOINT"):
        return environment.parse_endpoint(listed, "PADDLE_WORKER_ENDPOINT")
    try:
        return (network.address_toward(master[0]) if master else network.LOOPBACK), 0
    except OSError as error:
        raise UnavailableError(f"There is no way to the master at {master}: {error}") from None


def _store(rank: int, size: int, master: tuple[str, int] | None) -> c10d.Store:
    timeout = environment.group_timeout()
    if master is None:
        store = rendezvous.job_store(rank, size, timeout)
    else:
        is_jobs = not JobDir.current() and os.environ.get("MASTER_PORT") == str(master[1])
        serves = rendezvous.is_stores_server(rank) if is_jobs else rank == 0
        store = rendezvous.lasting_tcp_store(*master, serves, timeout)
    return rendezvous.fresh_keys(c10d.PrefixStore("rpc", store), rank)


def _try_neighbours(store: c10d.Store, agent: _Agent) -> None:
    """Each worker calls its neighbour, so that a firewall is an error on all of them at once."""
    workers, rank, fault = [*agent.workers.values()], agent.own.rank, None
    try:
        agent.client.call(workers[rank - 1], _request(int, None, None), None)
    except RpcError as error:
        fault = str(error)
    timeout, store = environment.group_timeout(), c10d.PrefixStore("tried", store)
    faults = rendezvous.store_all_gather(store, rank, range(len(workers)), fault, timeout)
    if any(faults):
        rendezvous.await_readers(store, rank, len(workers))
        raise RpcError(next(filter(None, faults)))


def _rendezvous(
    store: c10d.Store, own: WorkerInfo, size: int
) -> tuple[dict[str, WorkerInfo], bytes]:
    """Return all workers by name, and the secret that their connections must prove."""
    timeout = environment.group_timeout()
    try:
        hosts, answers, _ = rendezvous.admit(store, own.rank, range(size), vars(own), timeout)
    except CollectiveTimeoutError as error:
        late = str(error).partition(" did not")[0]
        raise CollectiveTimeoutError(f"{late} did not call init_rpc in time.") from None
    for name, count in Counter(each["name"] for each in answers).items():
        if count > 1:
            rendezvous.await_readers(store, own.rank, size)
            raise ArgumentError(f"{count} workers are called {name!r}. Each needs its own name.")
    workers = {each["name"]: WorkerInfo(**each) for each in answers}
    return workers, secret_for(is_one_host=len(set(hosts)) == 1)


def _disown_after_fork() -> None:
    global _agent
    if _agent:
        _agent.server.disown()
    _agent = None


os.register_at_fork(after_in_child=_disown_after_fork)
